package replica

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/store"
	"github.com/bloomsync/bloomsync/internal/transact"
)

// OpenFrom is Open for a filter with a source. It returns once the filter is complete, whoever has scanned it.
func OpenFrom(ctx context.Context, f *store.Filter, config Config) (*Replica, error) {
	r, err := Open(ctx, f, config)
	if err != nil {
		return nil, err
	}
	opened := false
	defer func() {
		if !opened { // also when the source panics
			r.shutDown(ctx)
		}
	}()
	pause := 100 * time.Millisecond
	for due := !config.Offline || r.Status().Connected; due; {
		err := r.await(ctx, patience, func(m *protocol.Replica) (done bool, err error) {
			done, due, err = m.AwaitedScan(time.Now())
			return done, err
		})
		if err == nil && due {
			_, err = r.scanIfDue(ctx, config.Source, config.Progress)
		}
		if fault.IsAny(err, protocol.ErrLeased, fault.ErrInterrupted) {
			if pipe.Sleep(ctx, pause); errors.Is(err, fault.ErrInterrupted) {
				pause = min(2*pause, 5*time.Second) // each try has cost a scan
			}
		} else if err != nil {
			return nil, err
		}
	}
	opened = true
	r.tell((*protocol.Replica).ScanInBackground)
	return r, nil
}

// scanIfDue takes the lease, and does the scan that is then due, if any.
func (r *Replica) scanIfDue(ctx context.Context, source Source, progress func(done, total uint64)) (began bool, err error) {
	err = transact.Holding(ctx, r.store, protocol.RebuildJob, func(ctx context.Context, owner string) error {
		var plan protocol.ScanPlan
		if err := r.Sync(ctx, false); err != nil {
			return err
		}
		r.tell(func(m *protocol.Replica) { plan = m.DueScan(time.Now()) })
		how := Rebuild{Source: source, Progress: progress, Resize: plan.Resize, AllowShrink: r.config.AllowShrink}
		began = plan.Kind != protocol.NoScan
		switch plan.Kind {
		case protocol.NoScan:
			return protocol.ErrLeased // as good as: another process has been first
		case protocol.AutoRebuild:
			return r.recordingFailure(ctx, func() error { return r.rebuild(ctx, owner, how) })
		default:
			return r.recordingFailure(ctx, func() error { return r.fill(ctx, plan, how) })
		}
	})
	if err == nil {
		err = r.Sync(ctx, false)
	}
	return began, err
}

// recordingFailure runs a scan, whose caller has the lease.
func (r *Replica) recordingFailure(ctx context.Context, scan func() error) error {
	began := time.Now()
	err := scan()
	if err != nil && !fault.IsAny(err, fault.ErrInterrupted, fault.ErrInvalid) && r.ctx.Err() == nil {
		pipe.CleanUp(ctx, func(ctx context.Context) { // it only paces the next try
			_, _ = transact.Apply(ctx, r.store, protocol.ScanFailed(began), transact.Options{Clock: r.view().Clock})
		})
	}
	return err
}

// fill completes the filter, and drops no key.
func (r *Replica) fill(ctx context.Context, plan protocol.ScanPlan, how Rebuild) error {
	ctx, stop := r.untilSuspected(ctx, plan.Base)
	defer stop()
	c := newCollector(plan.Base.Spec)
	c.stored, c.addMissing = plan.Stored, r.adderOfMissing(ctx)
	if _, err := r.carryOver(ctx, c, plan.Base.Scans, true); err != nil {
		return err
	}
	return r.scan(ctx, how, c, plan.Base, func(scan protocol.Scan) protocol.Edit { return protocol.FinishScan(plan.Kind, scan) })
}

// untilSuspected returns ctx, ended by a possible loss after base. A scan can then
// complete nothing, and would only keep the lease from the one that must follow.
func (r *Replica) untilSuspected(ctx context.Context, base protocol.Meta) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		cancel(r.await(ctx, 0, func(m *protocol.Replica) (bool, error) {
			err := m.Interrupts(base)
			return err != nil, err
		}))
	}()
	return ctx, func() { cancel(nil) }
}

// carryOver gives c the pinned keys and, if asked to, the recent ones. It returns the stamp of the last gap among those.
func (r *Replica) carryOver(ctx context.Context, c *Collector, scans protocol.Scans, recent bool) (gap protocol.Stamp, err error) {
	if err = r.store.ReadPins(ctx, c.carryOver); err != nil || !recent {
		return 0, err
	}
	return r.store.ReadRecent(ctx, scans.FirstRecent(r.now()), c.carryOver)
}

func (r *Replica) now() protocol.Moment {
	clock := r.view().Clock
	return clock.At(time.Now())
}

// scan reads the source into c, and commits the edit that finish makes of the result.
func (r *Replica) scan(ctx context.Context, how Rebuild, c *Collector, base protocol.Meta, finish func(protocol.Scan) protocol.Edit) (err error) {
	if err := c.spec.CheckKeys(r.config.Integers); err != nil {
		return err
	}
	scan := protocol.Scan{Base: base, Began: time.Now()}
	// A source that stops early because its context has ended may still return nil.
	if err := how.Source(ctx, c); err != nil || ctx.Err() != nil {
		return fmt.Errorf("bloomsync: scanning the source of %q: %w", r.store.Name, errors.Join(err, context.Cause(ctx)))
	}
	scan.List, scan.Keys, err = c.finish()
	if err == nil && !how.AllowShrink {
		err = scan.CheckShrinkage()
	}
	if err == nil && c.stored != nil {
		err = r.flush(ctx, patience, false)
	}
	options := transact.Options{Progress: pipe.NewProgress(how.Progress)}
	describe := func() error {
		err := r.Sync(ctx, false)
		r.tell(func(m *protocol.Replica) { m.Describe(&scan); options.Clock = m.View().Clock })
		return err
	}
	if err = cmp.Or(err, describe()); err == nil {
		_, err = transact.Apply(ctx, r.store, protocol.ReserveFor(scan), options)
	}
	if err == nil {
		err = describe() // writers may have added to the layer, or filled it, before the reservation
	}
	if err != nil {
		return err
	}
	var result transact.Result
	r.tell((*protocol.Replica).BeginUpload)
	defer r.tell(func(m *protocol.Replica) { m.EndUpload(result.Uploads) })
	for began := time.Now(); ; pipe.Sleep(ctx, 200*time.Millisecond) {
		// A scan is dear to repeat, so damage that the upload meets gets time to be repaired.
		if result, err = transact.Apply(ctx, r.store, finish(scan), options); !errors.Is(err, fault.ErrCorrupt) {
			return err
		} else if time.Since(began) > protocol.RepairPatience {
			return errors.Join(fault.ErrInterrupted, err)
		}
		r.tell((*protocol.Replica).HearCall)
	}
}

// Rebuild describes one.
type Rebuild struct {
	Source      Source
	Grace       protocol.Grace
	Progress    func(done, total uint64)
	Resize      protocol.Resize
	Mirror      bool
	AllowShrink bool
}

// Rebuild returns when the copy has the rebuilt filter.
func (r *Replica) Rebuild(ctx context.Context, how Rebuild) error {
	how.AllowShrink = how.AllowShrink || r.config.AllowShrink
	err := r.view().Refusal
	if err == nil {
		err = r.Sync(ctx, false)
	}
	if err != nil {
		return err
	}
	ctx, cancel := pipe.CancelOnClose(ctx, r.ctx)
	defer cancel()
	err = transact.Holding(ctx, r.store, protocol.RebuildJob, func(ctx context.Context, owner string) error {
		return r.recordingFailure(ctx, func() error { return r.rebuild(ctx, owner, how) })
	})
	if errors.Is(err, protocol.ErrLeased) {
		return fault.New(fault.ErrBusy, "%q", r.store.Name)
	}
	if err == nil && how.Mirror {
		err = transact.StartMirroring(ctx, r.store, r.view().Clock)
	}
	if err == nil {
		if err := r.syncAfterWrite(ctx); err != nil {
			return err
		}
		return r.awaitReplication(ctx, patience)
	}
	pipe.CleanUp(ctx, func(ctx context.Context) { // failing that, any replica tidies later
		var edit protocol.Edit
		if r.Sync(ctx, true) == nil {
			r.tell(func(m *protocol.Replica) { edit = m.Tidy() })
		}
		if edit != nil {
			if _, err := transact.Apply(ctx, r.store, edit, transact.Options{Clock: r.view().Clock}); err == nil {
				_ = r.Sync(ctx, true)
			}
		}
	})
	return err
}

// rebuild runs under the lease of owner.
func (r *Replica) rebuild(ctx context.Context, owner string, how Rebuild) error {
	// Keys that were queued or lost before the call are older than the rebuild.
	if err := r.flush(ctx, patience, false); err != nil {
		return err
	}
	how.Resize.Keys = r.Stats().EstimatedKeys
	if err := r.changeHasherIfNeeded(ctx, how); err != nil {
		return err
	}
	begun, err := transact.Apply(ctx, r.store, protocol.BeginRebuild(owner, how.Resize), transact.Options{Clock: r.view().Clock})
	if err != nil {
		return err
	}
	ctx, stop := r.untilSuspected(ctx, begun.Base)
	defer stop()
	began, grace := time.Now(), cmp.Or(how.Grace, begun.Base.Scans.Grace)
	target, _ := how.Resize.Of(begun.Base.Spec) // the edit has checked it
	c := newCollector(target)
	gap, err := r.carryOver(ctx, c, begun.Base.Scans, !how.Grace.Stated)
	if err != nil {
		return err
	}
	if wait := max(grace.Wait()-time.Since(began), protocol.ExtraWait(gap, r.now())); wait > 0 && !pipe.Sleep(ctx, wait) {
		return context.Cause(ctx)
	}
	return r.scan(ctx, how, c, begun.Base, func(scan protocol.Scan) protocol.Edit { return protocol.FinishRebuild(owner, how.Grace, scan) })
}

// changeHasherIfNeeded scans before it replaces anything, so that a source that fails loses no key.
func (r *Replica) changeHasherIfNeeded(ctx context.Context, how Rebuild) error {
	base := r.view().Meta
	if !base.Exists() || base.Spec.Window != 0 {
		return nil // BeginRebuild reports these
	}
	target, err := how.Resize.Of(base.Spec)
	if err != nil || target.Hasher == base.Spec.Hasher {
		return err
	}
	if err := r.scan(ctx, how, newCollector(target), base, protocol.ChangeHasher); err != nil {
		return err
	}
	return r.Sync(ctx, false)
}
