package remote

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/transact"
)

const (
	checkpointTimeout = time.Minute
	// leasedDelay spaces out a writer's attempts while another process holds the lease.
	leasedDelay = 20 * time.Millisecond
	// The tail that a mirrored filter may keep at Close: about one page of single keys, or more just after a commit.
	maxBytesAtClose, maxRecentBytesAtClose = 4 << 10, 64 << 10
)

// checkpointOptions are those of one run.
type checkpointOptions struct {
	trimsAll bool
	// If eagerFor is set, the run is only for the entry with this stamp, and keeps to one commit per MirrorPeriod
	// among all writers. Each commit makes Redis refuse the appends in flight.
	eagerFor protocol.Stamp
}

var errTooSoon = errors.New("the last commit is too recent for an eager checkpoint")

// checkpointer runs one checkpoint at a time, in the background: a caller's deadline may be too short for it.
type checkpointer struct {
	run func(context.Context, checkpointOptions) error

	mu         sync.Mutex
	current    *checkpoint // nil if none is running
	timer      *time.Timer // nil unless one is scheduled
	lastAppend protocol.Stamp
	isClosed   bool
}

type checkpoint struct {
	done chan struct{}
	err  error
}

// schedule follows an append that has left the filter as m.
func (c *checkpointer) schedule(m *protocol.Meta) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastAppend = max(c.lastAppend, m.Head.Stamp)
	if m.Unsaved() > m.CheckpointBytes() && !c.isClosed {
		c.start(checkpointOptions{})
	} else if m.Mirror {
		c.startTimer()
	}
}

// startTimer does nothing if one is pending. The caller holds mu.
func (c *checkpointer) startTimer() {
	if c.timer == nil && !c.isClosed {
		c.timer = time.AfterFunc(protocol.MirrorPeriod, c.handleTimer)
	}
}

func (c *checkpointer) handleTimer() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.timer = nil
	if c.current != nil { // it may have begun before the last append
		c.startTimer()
	} else if !c.isClosed {
		c.start(checkpointOptions{eagerFor: c.lastAppend})
	}
}

// start returns the running checkpoint, after starting one if there is none. The caller holds mu.
func (c *checkpointer) start(options checkpointOptions) *checkpoint {
	if c.current != nil {
		return c.current
	}
	started := &checkpoint{done: make(chan struct{})}
	c.current = started
	go func() {
		ctx, cancel := context.WithTimeout(context.Background(), checkpointTimeout)
		defer cancel()
		err := c.run(ctx, options)
		c.mu.Lock()
		defer c.mu.Unlock()
		if errors.Is(err, errTooSoon) {
			c.startTimer()
		} else {
			started.err = err
		}
		c.current = nil
		close(started.done)
	}()
	return started
}

func (c *checkpointer) runAndWait(ctx context.Context) error {
	c.mu.Lock()
	started := c.start(checkpointOptions{})
	c.mu.Unlock()
	return started.wait(ctx)
}

// close waits for the running checkpoint, or for a last one if v's tail would slow other handles.
func (c *checkpointer) close(ctx context.Context, v *view) error {
	c.mu.Lock()
	if c.timer != nil {
		c.timer.Stop()
	}
	isLong := v.Unsaved() > maxRecentBytesAtClose || v.Unsaved() > maxBytesAtClose && !v.hasRecentCommit()
	running, isDue := c.current, !c.isClosed && c.lastAppend != 0 && v.Mirror && isLong
	c.isClosed = true
	c.mu.Unlock()
	if running != nil {
		if err := running.wait(ctx); err != nil {
			return err
		}
	}
	if isDue {
		c.mu.Lock()
		last := c.start(checkpointOptions{trimsAll: v.ShouldTrimAtClose()})
		c.mu.Unlock()
		_ = last.wait(ctx) // the log holds the keys either way
	}
	return nil
}

func (c *checkpoint) wait(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-c.done:
		return c.err
	}
}

func (v *view) hasRecentCommit() bool {
	return v.now().Stamp < v.Version.Stamp.Add(protocol.MirrorPeriod)
}

// saveLog returns nil also if another process is doing the work, or has done it.
func (r *Filter) saveLog(ctx context.Context, options checkpointOptions) error {
	if options.eagerFor != 0 {
		if v, err := r.refreshView(ctx); err != nil || v.Unsaved() == 0 || v.Watermark.Stamp >= options.eagerFor {
			return err
		} else if v.hasRecentCommit() {
			return errTooSoon
		}
	}
	err := transact.Holding(ctx, r.store, protocol.CheckpointJob, func(ctx context.Context, _ string) error {
		_, err := transact.Checkpoint(ctx, r.store, r.view.Load().clock, options.trimsAll)
		return err
	})
	if errors.Is(err, protocol.ErrLeased) {
		pipe.Sleep(ctx, leasedDelay)
	}
	if fault.IsAny(err, protocol.ErrLeased, protocol.ErrSuperseded) {
		return nil
	}
	return r.store.CallForRepair(ctx, err)
}
