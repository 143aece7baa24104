package replica

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync"
	"time"
	"unsafe"

	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/seats"
)

// Source passes every key of the system of record to a Collector.
type Source func(ctx context.Context, into *Collector) error

// stallLimit is how long a scan in the background may go without a key. Its lease keeps all others waiting.
const stallLimit = 30 * time.Minute

// unattended is for a scan that has no caller to take a panic or to set a deadline.
func unattended(source Source) Source {
	return func(ctx context.Context, into *Collector) error {
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		seen := uint64(0)
		defer pipe.Every(ctx, stallLimit, func(context.Context) {
			if keys := into.count(); keys > seen {
				seen = keys
			} else {
				cancel(fmt.Errorf("no key in %v", stallLimit))
			}
		})()
		return errors.Join(callIsolated(func() error { return source(ctx, into) }), context.Cause(ctx))
	}
}

// callIsolated runs a user's function on another goroutine, and turns a panic or runtime.Goexit into an error.
func callIsolated(call func() error) error {
	result := make(chan error, 1)
	go func() {
		err := errors.New("the function called runtime.Goexit")
		defer func() {
			if p := recover(); p != nil {
				err = fmt.Errorf("panic: %v\n\n%s", p, debug.Stack())
			}
			result <- err
		}()
		err = call()
	}()
	return <-result
}

// Collector gathers a source's keys in a private filter or, in a rescan, adds
// those that the shared one lacks. It is safe for concurrent use.
type Collector struct {
	spec layer.Spec

	// For a rescan.
	stored     *probe.Group
	addMissing func(probe.Keys) error

	hashing probe.View
	batches seats.Row[batch]

	mu    sync.Mutex // comes after the lock of a batch
	err   error
	stack layer.Stack // not started while it is empty
}

// batch is keys on their way to the private filter.
type batch struct {
	seen    uint64
	n       int
	digests [probe.Chunk]probe.Digest
}

func newCollector(spec layer.Spec) *Collector {
	c := &Collector{spec: spec}
	c.hashing.Hasher = spec.Hasher
	c.hashing.Prepare(nil)
	return c
}

// Add takes one key.
func (c *Collector) Add(keys probe.KeyType, key unsafe.Pointer) {
	d := c.hashing.Digest(keys, key)
	missing := c.stored != nil && !c.isStored(d)
	seat := c.batches.Take()
	if seat.Value.seen++; c.stored == nil {
		c.keep(&seat.Value, d)
	}
	if seat.Unlock(); missing {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.err == nil {
			c.err = c.addMissing(probe.Keys{Type: keys, First: key, Len: 1}.Clone()) // without the copy, every key would move to the heap
		}
	}
}

func (c *Collector) count() (keys uint64) {
	for b := range c.batches.Each() {
		keys += b.seen
	}
	return keys
}

func (c *Collector) isStored(d probe.Digest) bool {
	return c.stored != nil && len(c.stored.Tables) > 0 && c.stored.Test(d)
}

// carryOver takes digests that were added before the scan. Pins from before a
// Replace can be of another width.
func (c *Collector) carryOver(packed string) {
	seat := c.batches.Take()
	defer seat.Unlock()
	for _, d := range c.spec.Unpack(nil, packed[:len(packed)-len(packed)%c.spec.DigestBytes()]) {
		if !c.isStored(d) {
			c.keep(&seat.Value, d)
		}
	}
}

func (c *Collector) keep(b *batch, d probe.Digest) {
	b.digests[b.n] = d
	if b.n++; b.n == len(b.digests) {
		c.flush(b)
	}
}

func (c *Collector) flush(b *batch) {
	if stack, err := c.started(); err == nil {
		stack.Add(b.digests[:b.n])
	}
	b.n = 0
}

func (c *Collector) started() (layer.Stack, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil && c.stack.List() == nil {
		c.err = c.stack.Start(layer.NewList(c.spec, nil))
	}
	return c.stack, c.err
}

// finish returns the private filter, which after a rescan is most often nil, and the number of keys.
func (c *Collector) finish() (*layer.List, uint64, error) {
	for b := range c.batches.Each() {
		if b.n > 0 {
			c.flush(b)
		}
	}
	if c.stored == nil {
		c.flush(new(batch)) // an empty source gives an empty filter
	}
	keys := c.count()
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.stack.List(), keys, c.err
}

// adderOfMissing returns a Collector's addMissing. It leaves most of the backlog to the user's Adds.
func (r *Replica) adderOfMissing(ctx context.Context) func(probe.Keys) error {
	unflushed := 0
	return func(key probe.Keys) error {
		err := r.addAfterRoom(ctx, key)
		if unflushed++; err == nil && unflushed >= min(r.config.Backlog/4, 16<<10) {
			unflushed, err = 0, r.flush(ctx, patience, false)
		}
		return err
	}
}
