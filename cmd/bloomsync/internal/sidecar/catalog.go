package sidecar

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/bloomsync/bloomsync"
)

// leastIdle is how long a filter must be unused before it is closed to make room for another.
const leastIdle = time.Minute

// catalog is the open filters, within the limits on their number and memory.
type catalog struct {
	Config
	bytes atomic.Int64 // of all entries

	mu      sync.RWMutex
	entries map[string]*entry
	closing sync.WaitGroup

	// Clients share a load, so it does not end with the one that began it.
	loading     sync.WaitGroup
	loadContext context.Context
	cancelLoads context.CancelFunc
}

type entry struct {
	name   string
	opened chan struct{} // closed once Filter or err is set
	Filter
	err error

	usedAt           atomic.Int64 // Unix seconds
	fixed, lowerCase atomic.Bool
	bytes            int64 // under catalog.mu
}

func (e *entry) isOpen() bool {
	select {
	case <-e.opened:
		return e.err == nil
	default:
		return false
	}
}

// isOutdated reports whether err says that the filter has been deleted, or replaced by another kind. A mismatch
// can also be a new filter where Redis has lost this one. Opening that would answer "no" for e's keys.
func (e *entry) isOutdated(err error) bool {
	if err == nil || errors.Is(err, bloomsync.ErrUndecided) {
		return false
	}
	return errors.Is(err, bloomsync.ErrNotFound) || errors.Is(err, bloomsync.ErrClosed) || errors.Is(err, bloomsync.ErrMismatch) && !e.HasUnstoredKeys()
}

func (e *entry) markUsed() {
	if now := time.Now().Unix(); e.usedAt.Load() != now {
		e.usedAt.Store(now)
	}
}

// findOpen returns nil unless the filter is loaded.
func (c *catalog) findOpen(name []byte) *entry {
	c.mu.RLock()
	e := c.entries[string(name)]
	c.mu.RUnlock()
	if e == nil || !e.isOpen() {
		return nil
	}
	return e
}

// use calls do with the filter called name, and opens the filter again if it is outdated.
func (c *catalog) use(ctx context.Context, name []byte, do func(*entry) error) error {
	for tries := 1; ; tries++ {
		e, err := c.open(ctx, name)
		if err != nil {
			return err
		}
		if err = do(e); !e.isOutdated(err) {
			return err
		}
		c.discard(ctx, e)
		if tries == 3 {
			return err
		}
	}
}

func (c *catalog) open(ctx context.Context, name []byte) (*entry, error) {
	c.mu.RLock()
	e := c.entries[string(name)]
	c.mu.RUnlock()
	if e == nil {
		// Not shared with a caller that began earlier, whose "not found" may be out of date.
		bytes, _, err := c.Store.Look(ctx, string(name))
		if err != nil {
			return nil, err
		}
		if e, err = c.admit(ctx, string(name), bytes); err != nil {
			return nil, err
		}
	}
	e.markUsed()
	select {
	case <-e.opened:
		return e, e.err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// admit starts to load the filter, unless another caller has.
func (c *catalog) admit(ctx context.Context, name string, bytes uint64) (*entry, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var err error
	if c.entries[name] == nil {
		err = c.makeRoom(ctx, 1, bytes)
	}
	if e := c.entries[name]; e != nil {
		return e, nil
	} else if err != nil {
		return nil, err
	}
	e := &entry{name: name, opened: make(chan struct{}), bytes: int64(bytes)}
	e.markUsed()
	c.entries[name] = e
	c.bytes.Add(e.bytes)
	c.loading.Go(func() { c.load(c.loadContext, e) })
	return e, nil
}

func (c *catalog) load(ctx context.Context, e *entry) {
	defer close(e.opened)
	e.Filter, e.err = c.Store.Open(ctx, e.name, func(stats bloomsync.Stats) {
		e.fixed.Store(stats.Fixed)
		e.lowerCase.Store(stats.LowerCase)
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.entries[e.name] == e {
			c.bytes.Add(int64(stats.Bytes) - e.bytes)
			e.bytes = int64(stats.Bytes)
		}
	})
	if e.err != nil {
		c.discard(ctx, e)
	}
}

// checkRoom returns an error unless so many more filters and bytes fit.
func (c *catalog) checkRoom(ctx context.Context, filters int, bytes uint64) error {
	if filters == 0 && uint64(c.bytes.Load())+bytes <= c.MaxMemory {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.makeRoom(ctx, filters, bytes)
}

// makeRoom closes idle filters, the longest unused first. The caller holds mu, which is released meanwhile.
func (c *catalog) makeRoom(ctx context.Context, filters int, bytes uint64) error {
	for {
		tooMany, total := len(c.entries)+filters > c.MaxFilters, uint64(c.bytes.Load())+bytes
		if !tooMany && total <= c.MaxMemory {
			return nil
		}
		var idlest *entry
		before := time.Now().Add(-leastIdle).Unix()
		for _, e := range c.entries {
			if at := e.usedAt.Load(); at <= before && e.isOpen() && !slices.Contains(c.Required, e.name) && !e.HasUnstoredKeys() {
				idlest, before = e, at
			}
		}
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case idlest != nil && bytes <= c.MaxMemory:
			c.mu.Unlock()
			err := idlest.CheckStored(ctx) // it may not have noticed a loss yet
			c.mu.Lock()
			if err != nil {
				idlest.markUsed()
			} else if c.entries[idlest.name] == idlest && idlest.usedAt.Load() == before {
				c.remove(ctx, idlest)
			}
		case tooMany:
			return refusal(fmt.Sprintf("ERR %d filters are in use, which is the limit; see --max-filters", len(c.entries)))
		default:
			return refusal(fmt.Sprintf("OOM the filters would take %s, and the limit is %s; see --max-memory", humanize.Bytes(total), humanize.Bytes(c.MaxMemory)))
		}
	}
}

func (c *catalog) discard(ctx context.Context, e *entry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.entries[e.name] == e {
		c.remove(ctx, e)
	}
}

// remove closes e in the background. No key is lost if that fails: each was stored before its reply.
func (c *catalog) remove(ctx context.Context, e *entry) {
	delete(c.entries, e.name)
	c.bytes.Add(-e.bytes)
	c.closing.Go(func() {
		if <-e.opened; e.err == nil {
			_ = e.Close(context.WithoutCancel(ctx))
		}
	})
}

// retryAfterRepair repeats do if it finds no filter while this process has a copy, which it first writes back.
func (c *catalog) retryAfterRepair(ctx context.Context, name string, do func() error) error {
	err := do()
	if e := c.findOpen([]byte(name)); e != nil && errors.Is(err, bloomsync.ErrNotFound) {
		if err = e.CheckStored(ctx); err == nil {
			err = do()
		}
	}
	return err
}

// getTTL returns 0 for a filter that does not expire.
func (c *catalog) getTTL(ctx context.Context, name string) (ttl time.Duration, err error) {
	err = c.retryAfterRepair(ctx, name, func() (err error) {
		_, ttl, err = c.Store.Look(ctx, name)
		return err
	})
	return ttl, err
}

func (c *catalog) setTTL(ctx context.Context, name string, ttl time.Duration) error {
	return c.retryAfterRepair(ctx, name, func() error { return c.Store.Expire(ctx, name, ttl) })
}

// delete is Store.Delete that this process sees at once.
func (c *catalog) delete(ctx context.Context, name string) error {
	err := c.retryAfterRepair(ctx, name, func() error { return c.Store.Delete(ctx, name) })
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := c.entries[name]; e != nil && err == nil {
		c.remove(ctx, e)
	}
	return err
}

func (c *catalog) create(ctx context.Context, name string, spec Spec) error {
	if _, err := c.getTTL(ctx, name); err == nil {
		return ErrExists
	} else if !errors.Is(err, bloomsync.ErrNotFound) {
		return err
	}
	bytes, err := bloomsync.SizeFor(spec.Capacity, spec.Rate, spec.Options()...)
	if err == nil {
		err = c.checkRoom(ctx, 1, bytes)
	}
	if err != nil {
		return err
	}
	return c.Store.Create(ctx, name, spec)
}

// all returns the open filters, by name.
func (c *catalog) all() (open []*entry) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, name := range slices.Sorted(maps.Keys(c.entries)) {
		if e := c.entries[name]; e.isOpen() {
			open = append(open, e)
		}
	}
	return open
}

func (c *catalog) close(ctx context.Context) error {
	c.cancelLoads()
	c.loading.Wait()
	open := c.all()
	errs := make([]error, len(open))
	for i, e := range open {
		c.closing.Go(func() {
			if err := e.Close(ctx); err != nil && !errors.Is(err, bloomsync.ErrNotFound) {
				errs[i] = fmt.Errorf("closing %q: %w", e.name, err)
			}
		})
	}
	c.closing.Wait()
	return errors.Join(errs...)
}
