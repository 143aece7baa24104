package replica

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/store"
	"github.com/bloomsync/bloomsync/internal/transact"
)

// perform does the I/O of an action, and fills in its results.
func (r *Replica) perform(action protocol.Action) {
	switch a := action.(type) {
	case *protocol.Join:
		a.Meta, a.Reading, a.Err = r.store.Read(r.ctx)
		a.Expired = a.MayHaveExpired && a.Err == nil && a.Meta.Health == protocol.Absent && r.store.Client.IsMiniredis(r.ctx)
	case *protocol.Exchange:
		r.gather(a)
		extras := store.Extras{SkipRoleCheck: a.Idle && !r.bell.roleCheckDue()}
		if a.Reply, a.Err = r.store.Exchange(pipe.Uninterrupted(r.ctx), &a.Request, extras); !extras.SkipRoleCheck {
			r.bell.noteRole(a.Err)
		}
	case *protocol.Fetch:
		a.Err = r.fetch(a)
	case *protocol.Commit:
		a.Err = transact.Holding(r.ctx, r.store, a.Job, func(ctx context.Context, _ string) error { return r.commit(ctx, a) })
	case *protocol.Audit:
		a.Err = r.audit(a)
	case *protocol.Rewrite:
		a.Err = r.rewrite(a)
	case *protocol.CallForRepair:
		_ = r.store.CallForRepair(r.ctx, fault.ErrCorrupt)
	case *protocol.Replicate:
		a.Err = r.store.AwaitReplicas(r.ctx, a.At, a.Replicas)
	case *protocol.ScanSource:
		a.Began, a.Err = r.scanIfDue(r.ctx, unattended(r.config.Source), nil)
	}
}

// signsOfLife keeps waiting calls patient during a long transfer.
func (r *Replica) signsOfLife(report func(done, total uint64)) *pipe.Progress {
	return pipe.NewProgress(func(done, total uint64) {
		if r.movedAt.Store(time.Now().UnixNano()); report != nil {
			report(done, total)
		}
	})
}

func (r *Replica) fetch(a *protocol.Fetch) (err error) {
	r.mu.Lock()
	ctx, cancel := r.fetchCtx, r.cancelFetch
	r.mu.Unlock()
	defer cancel()
	progress, bytes := r.signsOfLife(nil), 0
	if a.First {
		progress = r.signsOfLife(r.config.Progress)
	}
	for _, l := range a.Layers {
		wanted, _ := l.Wanted()
		bytes += len(wanted) * l.ShardBytes()
	}
	progress.Expect(uint64(bytes))
	for _, l := range a.Layers {
		shards := r.store.Shards(a.Hasher, l.Layer)
		_, known := l.Wanted()
		versions, err := shards.Versions(ctx, known)
		for i, v := range versions {
			l.Skip(known[i], v)
		}
		if changed, _ := l.Wanted(); err == nil && changed != nil {
			l.Write(func() { err = shards.Read(ctx, changed, l, progress) })
		}
		if err != nil {
			return err
		}
		a.Finished++
	}
	return nil
}

func (r *Replica) commit(ctx context.Context, a *protocol.Commit) (err error) {
	var result transact.Result
	if a.Lost != nil {
		log, err := r.store.ReadLog(ctx, protocol.Position{}, a.Lost)
		if err != nil && !errors.Is(err, protocol.ErrSuperseded) {
			return err
		}
		a.Edit = protocol.RecoverMeta(*a.Lost, log)
	}
	if a.FromLog {
		result, err = transact.Checkpoint(ctx, r.store, a.Clock, a.TrimAll)
	} else {
		result, err = transact.Apply(ctx, r.store, a.Edit, transact.Options{Clock: a.Clock, Progress: r.signsOfLife(nil)})
	}
	a.Committed, a.Uploads, a.Reading, a.Server = result.Committed, result.Uploads, result.Reading, result.Base.Server
	return err
}

func (r *Replica) audit(a *protocol.Audit) error {
	job, depth := a.Job, store.Glance
	if a.Thorough {
		depth = store.Everything
	} else if a.Headers {
		depth = store.Headers
	}
	if job == protocol.AuditJob { // this lease is left to run out, which spaces the audits of all replicas
		if err := r.store.Lease(r.ctx, store.Take, job, store.NewID(), a.LeaseLife); err != nil {
			return err
		}
		job = protocol.NoLease
	}
	return transact.Holding(r.ctx, r.store, job, func(ctx context.Context, _ string) error {
		for _, l := range a.Layers {
			damage, err := r.store.Shards(a.Meta.Spec.Hasher, l).Audit(ctx, depth, nil)
			if err != nil {
				return err
			}
			a.Damaged = append(a.Damaged, slices.Sorted(maps.Keys(damage)))
		}
		hasLog, err := r.store.HasLog(ctx)
		if a.NoLog = !hasLog; err == nil && a.Sweep {
			err = r.store.Sweep(ctx, a.Now)
		}
		return err
	})
}

func (r *Replica) rewrite(a *protocol.Rewrite) (err error) {
	to := store.Destination{Deadline: a.Meta.Deadline, Progress: r.signsOfLife(nil)}
	for _, l := range a.Layers {
		if err = r.store.Shards(a.Meta.Spec.Hasher, l.Layer).Rewrite(r.ctx, l.Shards, l.Data, to); err != nil {
			break
		}
	}
	for _, l := range a.Layers { // if one has been retired meanwhile, this has brought shards back
		err = errors.Join(err, r.store.Sweep(r.ctx, a.Now, l.Layer))
	}
	return err
}
