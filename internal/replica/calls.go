package replica

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/once"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
)

const patience = protocol.NoProgressTimeout

// question is asked of the machine, under mu, until it says that the call can return.
type question func(*protocol.Replica) (done bool, err error)

// await asks until it has an answer. If ctx has no deadline it gives up when
// nothing has worked for limit, unless limit is 0.
func (r *Replica) await(ctx context.Context, limit time.Duration, ask question) error {
	_, hasDeadline := ctx.Deadline()
	var giveUp <-chan time.Time
	for start := time.Now(); ; {
		r.mu.Lock()
		if done, err := ask(r.machine); done {
			r.mu.Unlock()
			return err
		}
		if r.changed == nil {
			r.changed = make(chan struct{})
		}
		changed := r.changed
		workedAt, cause := r.machine.Trouble()
		r.mu.Unlock()

		if limit > 0 && !hasDeadline && giveUp == nil {
			left := limit - min(time.Since(start), time.Since(workedAt))
			if !errors.Is(cause, fault.ErrCorrupt) { // reading damaged shards again is no progress
				left = max(left, limit-time.Since(time.Unix(0, r.movedAt.Load())))
			}
			if left <= 0 {
				return fault.Stale(cmp.Or(cause, fmt.Errorf("no answer from Redis in %v", limit)))
			}
			timer := time.NewTimer(left)
			defer timer.Stop()
			giveUp = timer.C
		}
		select {
		case <-changed:
		case <-giveUp:
			giveUp = nil
		case <-ctx.Done():
			return errors.Join(context.Cause(ctx), cause)
		}
	}
}

func (r *Replica) view() protocol.View {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.machine.View()
}

// Add queues keys. It waits only while the backlog is full.
func (r *Replica) Add(ctx context.Context, keys probe.Keys) error {
	if keys.Len == 0 {
		return r.TestBatch(keys, nil) // which is ErrClosed or nil
	}
	for {
		n, wake, err := r.Push(keys)
		if wake {
			r.wake()
		}
		if n == 0 && err == nil {
			err = r.await(ctx, 0, r.hasRoom)
		}
		if n == keys.Len || err != nil {
			return err
		}
		keys = keys.From(n)
	}
}

// addAfterRoom is Add for a caller that will wait for Redis anyway, even under FailWhenFull.
func (r *Replica) addAfterRoom(ctx context.Context, keys probe.Keys) error {
	for {
		if err := r.Add(ctx, keys); !errors.Is(err, fault.ErrBacklogFull) {
			return err
		}
		if err := r.flush(ctx, patience, false); err != nil {
			return err
		}
	}
}

// TestBatch looks keys up locally. After an error all answers are true.
func (r *Replica) TestBatch(keys probe.Keys, found []bool) error {
	isStale := r.StaleAt.HasPassed()
	v := r.View.Load()
	v.TestKeys(keys, found)
	if doubt := fault.DoubtOrStale(v.Doubt, isStale); doubt != nil && (slices.Contains(found, false) || errors.Is(doubt, fault.ErrClosed)) {
		return fault.FailOpen(found, doubt)
	}
	return nil
}

// claimStride bounds the keys that are hashed under mu.
const claimStride = 16 << 10

// Claim adds keys and sets won[i] if keys[i] was new.
func (r *Replica) Claim(ctx context.Context, keys probe.Keys, won []bool) error {
	doubt := r.TestBatch(keys, won)
	allPresent := keys.Len == 0 || doubt == nil && !slices.Contains(won, false)
	if clear(won); allPresent {
		return r.Add(ctx, keys) // as for Add: the layer that has them may be retiring
	}
	err := r.claimAll(ctx, keys, won)
	if r.config.Replicas > 0 && slices.Contains(won, true) {
		if errWait := r.awaitReplication(ctx, patience); errWait != nil {
			clear(won) // a failover could give these keys a second winner
			return errors.Join(cmp.Or(err, errWait), fault.ErrUndecided)
		}
	}
	return err
}

func (r *Replica) claimAll(ctx context.Context, keys probe.Keys, won []bool) error {
	var undecided error
	for done := 0; done < keys.Len; {
		v := r.view()
		if v.Refusal == nil && v.Doubt != nil {
			if err := r.Sync(ctx, false); err != nil {
				return errors.Join(err, undecided)
			}
			v = r.view()
		}
		if err := cmp.Or(v.Refusal, v.Doubt); err != nil {
			return errors.Join(err, undecided)
		}
		part := keys.From(done)
		part.Len = min(part.Len, claimStride)
		finished, err := r.claimInLog(ctx, part, won[done:])
		switch done += finished; {
		case errors.Is(err, protocol.ErrUndecided):
			undecided = err
		case err != nil && !errors.Is(err, protocol.ErrSuperseded): // after which the rest were not sent
			return errors.Join(err, undecided)
		}
	}
	return undecided
}

// claimInLog claims some of the first keys, and returns the number that need no further attempt.
func (r *Replica) claimInLog(ctx context.Context, keys probe.Keys, won []bool) (finished int, err error) {
	var c *protocol.Claim
	r.tell(func(m *protocol.Replica) { c, err = m.Claim(keys) })
	if err != nil {
		return 0, err
	}
	if c == nil {
		return 0, r.await(ctx, patience, r.hasRoom)
	}
	err = r.await(ctx, patience, func(m *protocol.Replica) (bool, error) { return m.Claimed(c) })
	if err == nil {
		return copy(won, c.Won), nil
	}
	r.tell(func(m *protocol.Replica) {
		// Answers are handed over even if later ones have failed: their winner must act.
		finished = copy(won, c.Won[:c.Decided])
		switch {
		case c.Done && errors.Is(c.Err, protocol.ErrUndecided):
			finished, err = len(c.Won), c.Err
		case m.Abandon(c) && !protocol.Permanent(err):
			err = errors.Join(err, fault.ErrUndecided)
		}
	})
	return finished, err
}

func (r *Replica) hasRoom(*protocol.Replica) (bool, error) { return !r.Full(), nil }

// syncAfterWrite follows a write that has bypassed the state machine.
func (r *Replica) syncAfterWrite(ctx context.Context) error {
	err := r.Sync(ctx, false)
	r.tell((*protocol.Replica).NoteWrite)
	return err
}

// Flush waits until the keys queued so far are in Redis, and any that Redis is known to have lost are back.
func (r *Replica) Flush(ctx context.Context) error { return r.flush(ctx, patience, true) }

func (r *Replica) flush(ctx context.Context, limit time.Duration, replicated bool) error {
	var f protocol.Flush
	r.tell(func(m *protocol.Replica) { f = m.Flush() })
	err := r.await(ctx, limit, func(m *protocol.Replica) (bool, error) { return m.Flushed(f) })
	if err != nil || !replicated {
		return err
	}
	return r.awaitReplication(ctx, limit)
}

// awaitReplication waits until as many of Redis's own replicas as the Config asks for have all earlier writes.
func (r *Replica) awaitReplication(ctx context.Context, limit time.Duration) error {
	if r.config.Replicas == 0 {
		return nil
	}
	var target uint64
	r.tell(func(m *protocol.Replica) { target = m.RequestReplication() })
	return r.await(ctx, limit, func(m *protocol.Replica) (bool, error) { return m.Replicated(target) })
}

// Sync waits for an exchange that begins after the call. With failFast it gives
// up as soon as Redis is known to be out of reach.
func (r *Replica) Sync(ctx context.Context, failFast bool) error {
	var exchange uint64
	return r.await(ctx, patience, func(m *protocol.Replica) (bool, error) {
		if exchange == 0 {
			if r.crowd.size.Add(1); r.crowd.boarding != 0 {
				exchange = r.crowd.boarding
			} else if exchange = m.Sync(); exchange != r.crowd.asked {
				r.crowd.asked = exchange
				r.wake()
			}
		}
		return m.Synced(exchange, failFast)
	})
}

// crowd is the Syncs that share exchanges.
type crowd struct {
	size     atomic.Int64 // since the last exchange was sent
	asked    uint64       // the last exchange that one has asked for
	boarding uint64       // an exchange that has yet to be sent, and so serves new ones too
}

// gather lets a crowd of Syncs, just woken by the last exchange, come back before
// a is sent. Otherwise the first to return would get a round trip to itself.
func (r *Replica) gather(a *protocol.Exchange) {
	const many, limit = 16, 2 * time.Millisecond
	if r.crowd.size.Swap(0) < many || a.Idle {
		return
	}
	board := func(exchange uint64) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.crowd.boarding = exchange
	}
	board(a.Number())
	defer board(0)
	for start, seen := time.Now(), int64(-1); time.Since(start) < limit && r.crowd.size.Load() != seen; runtime.Gosched() {
		seen = r.crowd.size.Load()
	}
}

// Status touches neither Redis nor the bits.
func (r *Replica) Status() protocol.Status {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.machine.Status(time.Now())
}

// Stats describes the copy, without the queue.
func (r *Replica) Stats() layer.Stats {
	if list := r.view().List; list != nil {
		return list.Stats()
	}
	return layer.Stats{FalsePositiveRate: 1}
}

// CopyInto starts stack as an independent copy, with the queued keys.
func (r *Replica) CopyInto(stack *layer.Stack) error {
	r.mu.Lock()
	v, loose := r.machine.View(), r.machine.Loose()
	doubt := fault.DoubtOrStale(v.Doubt, r.StaleAt.HasPassed())
	r.mu.Unlock()
	if doubt != nil {
		return doubt
	}
	list, err := v.List.Clone()
	if err == nil {
		err = stack.Start(list)
	}
	if err == nil {
		stack.Add(loose)
	}
	return err
}

// Once is for a key that the copy lacks. present must confirm a "no".
func (r *Replica) Once(ctx context.Context, key probe.Keys, present func(context.Context) (bool, error), do func(context.Context) error) (ran bool, err error) {
	v := r.view()
	if v.Refusal == nil && !v.Meta.Exists() { // the lease's name depends on the filter's seed
		err = r.Sync(ctx, true)
		v = r.view()
	}
	if err := cmp.Or(v.Refusal, err); err != nil {
		return false, err
	}
	return r.once.Run(ctx, key, once.Filter{LowerCase: v.Meta.Spec.LowerCase(), Present: present, Store: func(ctx context.Context) error {
		waiting, cancel := context.WithTimeout(ctx, patience) // for room in the backlog
		defer cancel()
		if err := r.addAfterRoom(waiting, key); err != nil {
			return err
		}
		return r.Flush(ctx)
	}}, do)
}
