package replica

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/retry"
	"github.com/bloomsync/bloomsync/internal/store"
)

// Insert pins keys, adds and flushes them, and runs commit. A rebuild that begins after the
// flush finds the pin, or else begins after the commit. If giveUp is not 0 and Redis is
// out of reach for that long, it commits anyway and reports that the keys were unsent.
func (r *Replica) Insert(ctx context.Context, keys probe.Keys, giveUp time.Duration, commit func(context.Context) error) (unsent bool, err error) {
	if err := r.view().Refusal; err != nil {
		return false, err
	}
	if keys.Len == 0 {
		return false, commit(ctx)
	}
	p := &pin{replica: r, keys: keys, id: store.NewID()}
	p.needsAdding()
	if giveUp == 0 {
		err = p.announce(ctx)
	} else {
		unsent, err = p.announceOrQueue(ctx, giveUp)
	}
	if err != nil {
		p.release(0)
		return false, err
	}
	p.wasLost = false
	defer p.keepUp(ctx)()
	if err = commit(ctx); err == nil {
		p.committed = true
	}
	return unsent, err
}

// pin is the keys of one Insert.
type pin struct {
	replica   *Replica
	keys      probe.Keys
	id        string
	hours     []int64  // of the hashes that may have it
	names     []string // of its parts
	committed bool

	// The keys need adding again if Redis has lost the pin, or a rebuild has begun.
	wasLost bool
	cutoffs [2]protocol.Stamp
}

// set writes the pin, in parts that each get the time of one round trip if that is not 0.
func (p *pin) set(ctx context.Context, trip time.Duration) error {
	v := p.replica.view()
	if !v.Meta.Exists() {
		return cmp.Or(v.Refusal, v.Doubt, fault.Stale(nil))
	}
	hour, hasher := protocol.PinHour(time.Now()), v.Meta.Spec.Hasher
	if !slices.Contains(p.hours, hour) {
		p.hours = append(p.hours, hour)
	}
	for i, stride := 0, protocol.MaxEntryBytes/16; i*stride < p.keys.Len; i++ {
		part := p.keys.From(i * stride)
		if part.Len = min(part.Len, stride); i == len(p.names) {
			p.names = append(p.names, p.id+strconv.Itoa(i))
		}
		writing, cancel := ctx, func() {}
		if trip > 0 {
			writing, cancel = context.WithTimeout(ctx, trip)
		}
		isNew, err := p.replica.store.Pin(writing, hour, p.names[i], string(hasher.Pack(nil, hasher.Append(nil, part))), v.Meta.PinExpiry(v.Clock.At(time.Now())))
		if cancel(); err != nil {
			return err
		}
		p.wasLost = p.wasLost || isNew
	}
	return nil
}

// setPatiently tries for as long as limit, unless that is 0.
func (p *pin) setPatiently(ctx context.Context, limit, trip time.Duration) error {
	var outage error
	for began, failures := time.Now(), 0; ; failures++ {
		err := p.set(ctx, trip)
		switch {
		case ctx.Err() != nil && errors.Is(err, ctx.Err()):
			return errors.Join(context.Cause(ctx), outage) // which says why it took so long
		case err != nil && ctx.Err() != nil:
			return errors.Join(context.Cause(ctx), err)
		case !isOutage(err):
			return err
		case limit > 0 && time.Since(began) >= limit:
			return fault.Stale(err)
		}
		outage = err
		pipe.Sleep(ctx, min(retry.Backoff(failures), 100*time.Millisecond))
	}
}

func isOutage(err error) bool {
	return err != nil && pipe.Outage(err) && !protocol.AboutData(err) && !fault.IsAny(err, fault.ErrClosed, errSlowFlush)
}

// announce rides out an outage as Flush does.
func (p *pin) announce(ctx context.Context) error {
	limit := patience
	if _, hasDeadline := ctx.Deadline(); hasDeadline {
		limit = 0
	}
	err := p.setPatiently(ctx, limit, 0)
	if err == nil {
		err = p.replica.addAfterRoom(ctx, p.keys)
	}
	if err == nil {
		err = p.replica.Flush(ctx)
	}
	return err
}

func (p *pin) announceOrQueue(ctx context.Context, giveUp time.Duration) (unsent bool, err error) {
	r := p.replica
	r.mu.Lock()
	unsent = r.gaveUp
	r.mu.Unlock()
	if unsent {
		return true, r.Add(ctx, p.keys)
	}
	if err = p.setPatiently(ctx, giveUp, giveUp); err == nil {
		if err = r.addAfterRoom(ctx, p.keys); err != nil {
			return false, err
		}
		err = r.flushWhileUp(ctx, giveUp)
	} else if ctx.Err() == nil && isOutage(err) {
		if err := r.Add(ctx, p.keys); err != nil {
			return false, err
		}
	}
	if ctx.Err() != nil || !isOutage(err) {
		return false, err
	}
	r.tell(func(m *protocol.Replica) { r.gaveUp = true; m.Sync() })
	return true, nil
}

// flushWhileUp is Flush that gives up once Redis has not answered for limit. A Flush can also wait for a checkpoint.
func (r *Replica) flushWhileUp(ctx context.Context, limit time.Duration) error {
	// With no deadline of its own, a wait lasts for as long as it makes progress.
	waiting, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	defer cancel(nil)
	defer context.AfterFunc(ctx, func() { cancel(context.Cause(ctx)) })()
	for began := time.Now(); ; {
		err := r.flush(waiting, limit, true)
		if ctx.Err() != nil || !isOutage(err) {
			return err
		}
		asking, stop := context.WithTimeout(waiting, limit)
		errSync := r.Sync(asking, true)
		if stop(); errSync != nil {
			return errSync
		} else if time.Since(began) > patience {
			return errors.Join(err, errSlowFlush)
		}
	}
}

var errSlowFlush = errors.New("bloomsync: Redis answers, but has not taken the keys")

// needsAdding reports whether the keys could have been dropped since it was last called.
func (p *pin) needsAdding() bool {
	m := p.replica.view().Meta
	now := [2]protocol.Stamp{m.Cutoff, m.Rebuild.From}
	needs := p.wasLost || now != p.cutoffs
	p.wasLost, p.cutoffs = false, now
	return needs
}

// keepUp renews the pin during a long commit, and adds the keys once more
// after it. That covers a pin that Redis has lost.
func (p *pin) keepUp(ctx context.Context) (stop func()) {
	period := 2*time.Second + time.Duration(p.keys.Len)*10*time.Microsecond
	renewing, cancel := context.WithCancel(context.WithoutCancel(ctx)) // commit may outlast ctx
	stopped := make(chan struct{})
	timer := time.AfterFunc(period, func() {
		defer close(stopped)
		for renewing.Err() == nil {
			if p.set(renewing, period) == nil && p.needsAdding() {
				_ = p.replica.Add(renewing, p.keys) // it fails only if no Add can succeed, or the commit has ended
			}
			pipe.Sleep(renewing, period)
		}
	})
	return func() {
		if cancel(); !timer.Stop() {
			<-stopped // the keys are the caller's again
		}
		_ = p.replica.Add(renewing, p.keys) // it does not wait for room, and the keys have been added once
		if p.committed {
			p.release(0)
		} else {
			p.release(time.Minute) // a commit that has timed out may yet take effect
		}
	}
}

// release removes the pin in the background, after a delay. One that is left expires.
func (p *pin) release(delay time.Duration) {
	r, hours, names := p.replica, p.hours, p.names
	unpin := func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		for i := 0; i < len(hours) && names != nil && r.ctx.Err() == nil; i++ {
			r.running.Go(func() { _ = r.store.Unpin(context.Background(), hours[i], names) })
		}
	}
	if delay == 0 {
		unpin()
	} else {
		time.AfterFunc(delay, unpin)
	}
}
