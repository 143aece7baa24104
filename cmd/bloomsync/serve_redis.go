package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/cmd/bloomsync/internal/sidecar"
)

// servedReplica is the [sidecar.Filter] of a filter in Redis.
type servedReplica[K bloomsync.Key] struct {
	*bloomsync.Shared[K]
	location place
	kind     kind[K]
	fresh    bool
	folded   bool // the library refuses a filter that changes in this
}

func openReplica[K bloomsync.Key](ctx context.Context, s *served, p place, k kind[K], changed func(bloomsync.Stats)) (_ sidecar.Filter, err error) {
	f := &servedReplica[K]{location: p, kind: k, fresh: s.fresh}
	var mu sync.Mutex // events can come before Open has returned
	opts := []bloomsync.OpenOption{bloomsync.OnEvent(func(e bloomsync.Event) {
		mu.Lock()
		defer mu.Unlock()
		if e.Err != nil && !errors.Is(e.Err, bloomsync.ErrNotFound) {
			say("%v", p.explain(e.Err))
		}
		if f.Shared != nil && e.Kind != bloomsync.EventCheckpoint && e.Kind != bloomsync.EventError {
			changed(f.Stats())
		}
	})}
	if s.readOnly {
		opts = append(opts, bloomsync.ReadOnly())
	}
	shared, err := bloomsync.Open[K](ctx, p.rdb, p.name, opts...)
	if err != nil {
		return nil, err
	}
	mu.Lock()
	defer mu.Unlock()
	stats := shared.Stats()
	f.Shared, f.folded = shared, stats.LowerCase
	changed(stats)
	return f, nil
}

func (f *servedReplica[K]) Test(ctx context.Context, items [][]byte, found []bool, mayWait bool) error {
	keys, err := f.kind.ofItems(items, f.folded)
	switch {
	case err != nil:
		return err
	case len(keys) == 0:
		return f.Shared.Status().Doubt
	case f.fresh && mayWait:
		return f.TestFreshBatch(ctx, keys, found)
	}
	err = f.TestBatch(keys, found)
	if f.fresh && (err != nil || slices.Contains(found, false)) {
		return sidecar.ErrMustWait
	}
	return err
}

func (f *servedReplica[K]) Add(ctx context.Context, items [][]byte, added []bool) error {
	keys, err := f.kind.ofItems(items, f.folded)
	// Keys that the copy has are not claimed in Redis, and it may be of a filter that has just been replaced.
	if err == nil && f.TestBatch(keys, added) == nil && slices.Contains(added, true) {
		err = f.Sync(ctx)
	}
	if clear(added); err == nil {
		err = f.AddIfNewBatch(ctx, keys, added)
	}
	if err == nil && slices.Contains(added, false) {
		err = f.Flush(ctx) // a key that was present may have been queued again, for a newer layer
	}
	return err
}

func (f *servedReplica[K]) Status() (bloomsync.Status, bool) { return f.Shared.Status(), true }

// HasUnstoredKeys relies on the library, which empties its copy only after a Delete, a Replace or an expiry.
func (f *servedReplica[K]) HasUnstoredKeys() bool {
	doubt := f.Shared.Status().Doubt
	return doubt != nil && !errors.Is(doubt, bloomsync.ErrNotFound) && f.Stats().Layers > 0
}

func (f *servedReplica[K]) CheckStored(ctx context.Context) error {
	err := f.Sync(ctx)
	if err == nil {
		err = f.Flush(ctx) // it waits for a repair
	}
	if errors.Is(err, bloomsync.ErrNotFound) || errors.Is(err, bloomsync.ErrMismatch) && !f.HasUnstoredKeys() {
		return nil
	} else if err != nil {
		return err
	}
	// A read-only replica repairs nothing, and keeps lost layers beside those in Redis.
	info, err := bloomsync.Inspect(ctx, f.location.rdb, f.location.name)
	if bytes := f.Stats().Bytes; err == nil && bytes > info.Bytes {
		return retryableError{fmt.Errorf("the filter has %d bytes in this process, and only %d in Redis", bytes, info.Bytes)}
	}
	return err
}

// createInRedis leaves a filter that another process has just created as it is.
func createInRedis(ctx context.Context, p place, spec sidecar.Spec, opts []bloomsync.FilterOption) error {
	f, err := bloomsync.OpenRemote[[]byte](ctx, p.rdb, p.name, bloomsync.AllowUnmirrored(), bloomsync.CreateIfMissing(spec.Capacity, spec.Rate, opts...))
	if errors.Is(err, bloomsync.ErrMismatch) {
		return sidecar.ErrExists
	} else if err != nil {
		return err
	}
	stats, err := f.Stats(ctx)
	if err == nil && spec != (sidecar.Spec{Capacity: stats.Capacity, Rate: stats.TargetRate, Fixed: stats.Fixed}) {
		return sidecar.ErrExists
	}
	return err
}
