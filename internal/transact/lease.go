package transact

import (
	"context"
	"errors"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/store"
)

// Holding runs work under the job's lease, or returns [protocol.ErrLeased]. The
// context ends if the lease is lost.
func Holding(ctx context.Context, f *store.Filter, job protocol.Job, work func(ctx context.Context, owner string) error) error {
	if job == protocol.NoLease {
		return work(ctx, "")
	}
	owner, life := store.NewID(), 3*time.Second
	if job == protocol.RebuildJob {
		life = 10 * time.Second // it outlasts a failover, since a scan is dear to repeat
	}
	if err := f.Lease(ctx, store.Take, job, owner, life); err != nil {
		return err
	}
	defer pipe.CleanUp(ctx, func(ctx context.Context) { _ = f.Lease(ctx, store.Release, job, owner, 0) }) // it also ends by itself
	leased, lose := context.WithCancelCause(ctx)
	defer lose(nil)
	defer pipe.Every(leased, life/4, func(ctx context.Context) {
		if errors.Is(f.Lease(ctx, store.Renew, job, owner, life), protocol.ErrLeased) {
			lose(fault.New(fault.ErrInterrupted, "%q: the lease on the %s was lost", f.Name, job))
		}
	})()
	return work(leased, owner)
}
