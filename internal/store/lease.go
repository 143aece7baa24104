package store

import (
	"context"
	"time"

	"github.com/bloomsync/bloomsync/internal/protocol"
)

// LeaseAction is what to do with a lease.
type LeaseAction string

// The lease actions.
const (
	Take    LeaseAction = "take"
	Renew   LeaseAction = "renew"
	Release LeaseAction = "release"
)

func (f *Filter) leaseKey(job protocol.Job) string { return f.key("lease:" + string(job)) }

// Lease returns [protocol.ErrLeased] if owner does not have the job's lease and cannot take it.
func (f *Filter) Lease(ctx context.Context, action LeaseAction, job protocol.Job, owner string, life time.Duration) error {
	held, err := f.Client.Eval(ctx, leaseScript, []string{f.leaseKey(job)}, string(action), owner, max(1, life.Milliseconds())).Bool()
	if err == nil && !held {
		return protocol.ErrLeased
	}
	return err
}

// EndAudits removes the lease on audits, which could outlive the filter.
func (f *Filter) EndAudits(ctx context.Context) error {
	return f.Client.Do(ctx, "unlink", f.leaseKey(protocol.AuditJob)).Err()
}
