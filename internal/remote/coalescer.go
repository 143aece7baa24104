package remote

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/bloomsync/bloomsync/internal/probe"
)

// result is the outcome of a lookup or a claim for one key.
type result uint8

const (
	pending result = iota
	absent         // for a claim, it has won
	present
	undecided // the claim may be in the log
)

func toResult(isFound bool) result {
	if isFound {
		return present
	}
	return absent
}

// operation fills the results of keys. After an error, some may be pending.
type operation func(ctx context.Context, keys probe.Keys, results []result) error

// coalescer lets concurrent calls of one operation share round trips. A call that finds
// few others in flight runs at once. The rest wait, and run as one batch when a slot is free.
type coalescer struct {
	mu       sync.Mutex
	inFlight int
	next     *batch // nil if no call waits
}

const (
	// maxInFlight keeps Redis busy while this process handles a reply, and
	// means that one slow connection does not stop all calls.
	maxInFlight = 2
	// maxMergedKeys is the size above which a call has its own round trips.
	maxMergedKeys = 64
)

// MaxBatchDelay is when a batch starts although no slot is free: the others' connections may be silent. Only tests change it.
var MaxBatchDelay = 25 * time.Millisecond

// batch is the calls that share one run of the operation.
type batch struct {
	calls       []*call
	waiterCount int
	cancel      context.CancelFunc // nil until it has started
	done        chan struct{}
	timer       *time.Timer
}

type call struct {
	keys     probe.Keys // a copy, since the caller may return first
	results  []result
	err      error
	deadline time.Time // zero for none
}

// run runs op on keys, possibly merged with those of other calls. If ctx ends first,
// the error is its cause, and isAbandoned says whether op has received the keys.
func (c *coalescer) run(ctx context.Context, keys probe.Keys, results []result, op operation) (isMerged, isAbandoned bool, err error) {
	if keys.Len == 0 || keys.Len > maxMergedKeys {
		return false, false, op(ctx, keys, results)
	}
	c.mu.Lock()
	if c.inFlight < maxInFlight {
		c.inFlight++
		c.mu.Unlock()
		defer func() {
			if b, ctx := c.releaseSlot(); b != nil {
				go c.runBatches(ctx, b, op)
			}
		}()
		return false, false, op(ctx, keys, results)
	}
	if c.next == nil {
		b := &batch{done: make(chan struct{})}
		c.next, b.timer = b, time.AfterFunc(MaxBatchDelay, func() { c.runInExtraSlot(b, op) })
	}
	b, own := c.next, &call{keys: keys.Clone()}
	own.deadline, _ = ctx.Deadline()
	b.calls, b.waiterCount = append(b.calls, own), b.waiterCount+1
	c.mu.Unlock()

	select {
	case <-b.done:
		copy(results, own.results)
		return len(b.calls) > 1, false, own.err
	case <-ctx.Done():
		return false, c.removeCall(b, own), context.Cause(ctx)
	}
}

// removeCall reports whether b had started. Removing its last call cancels it.
func (c *coalescer) removeCall(b *batch, removed *call) (hasStarted bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	b.waiterCount--
	if b.cancel != nil {
		if b.waiterCount == 0 {
			b.cancel()
		}
		return true
	}
	b.calls = slices.DeleteFunc(b.calls, func(other *call) bool { return other == removed })
	if b.waiterCount == 0 {
		c.next = nil
		b.timer.Stop()
	}
	return false
}

// releaseSlot returns the batch that takes the slot over, if one is waiting.
func (c *coalescer) releaseSlot() (*batch, context.Context) {
	c.mu.Lock()
	defer c.mu.Unlock()
	b := c.next
	if b == nil {
		c.inFlight--
		return nil, nil
	}
	c.next = nil
	return b, b.start()
}

// runInExtraSlot runs b, if it is still waiting.
func (c *coalescer) runInExtraSlot(b *batch, op operation) {
	c.mu.Lock()
	if c.next != b {
		c.mu.Unlock()
		return
	}
	c.next, c.inFlight = nil, c.inFlight+1
	ctx := b.start()
	c.mu.Unlock()
	c.runBatches(ctx, b, op)
}

// start returns b's context. It has the latest deadline of b's calls, since
// go-redis frees a silent connection for a deadline but not for a cancellation.
func (b *batch) start() (ctx context.Context) {
	b.timer.Stop()
	if slices.ContainsFunc(b.calls, func(c *call) bool { return c.deadline.IsZero() }) {
		ctx, b.cancel = context.WithCancel(context.Background())
		return ctx
	}
	latest := slices.MaxFunc(b.calls, func(x, y *call) int { return x.deadline.Compare(y.deadline) })
	ctx, b.cancel = context.WithDeadline(context.Background(), latest.deadline)
	return ctx
}

func (c *coalescer) runBatches(ctx context.Context, b *batch, op operation) {
	for ; b != nil; b, ctx = c.releaseSlot() {
		parts := make([]probe.Keys, len(b.calls))
		for i, call := range b.calls {
			parts[i] = call.keys
		}
		keys := probe.Concat(parts)
		results := make([]result, keys.Len)
		err := op(ctx, keys, results)
		for _, call := range b.calls {
			call.results, call.err, results = results[:call.keys.Len], err, results[call.keys.Len:]
		}
		b.cancel()
		close(b.done)
		c.yieldToCallers(len(b.calls))
	}
}

// yieldToCallers lets the callers that have just been answered call again. Otherwise
// the first of them would get a round trip of its own, and the rest would wait for it.
func (c *coalescer) yieldToCallers(answeredCount int) {
	for range answeredCount / 4 {
		runtime.Gosched()
		c.mu.Lock()
		haveReturned := c.next != nil && c.next.waiterCount >= answeredCount
		c.mu.Unlock()
		if haveReturned {
			return
		}
	}
}
