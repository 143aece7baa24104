// Package replica drives a protocol.Replica: it owns the timer, the goroutines
// and the transfers, carries out the actions, and decides nothing. An idle
// replica has no goroutine.
package replica

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bloomsync/bloomsync/internal/once"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/store"
)

// Config is a replica's settings.
type Config struct {
	protocol.Config
	Offline     bool   // Open succeeds without Redis
	AllowShrink bool   // a scan may give far fewer keys than the last
	Source      Source // nil without one
	Progress    func(done, total uint64)
	OnEvent     func(protocol.Event)
}

// Replica is safe for concurrent use.
type Replica struct {
	*protocol.Queue // which has all that Add and lookups need

	config Config
	store  *store.Filter
	bell   *bell
	once   once.Runner

	// ctx ends the work in the background. It has none of a caller's values.
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
	woken   atomic.Bool                       // a goroutine is on its way to the machine
	heard   atomic.Pointer[protocol.Position] // on the bell, and not yet told to the machine
	called  atomic.Bool                       // the same for a call for repair
	movedAt atomic.Int64                      // when a transfer last made progress, in Unix ns

	mu          sync.Mutex // never held across I/O
	machine     *protocol.Replica
	timer       *time.Timer
	wakeAt      time.Time
	changed     chan struct{}   // closed, if not nil, when waiting calls should look again
	fetchCtx    context.Context // of the one fetch that can be in progress
	cancelFetch context.CancelFunc
	crowd       crowd
	gaveUp      bool // an Insert has found Redis out of reach, and no exchange has succeeded since
	events      eventQueue
}

func start(f *store.Filter, config Config) *Replica {
	config.Name, config.ID = f.Name, store.NewID()
	r := &Replica{config: config, store: f, machine: protocol.NewReplica(config.Config, time.Now())}
	r.ctx, r.stop = context.WithCancel(context.Background())
	r.Queue, r.once.Store, r.once.Lifetime = &r.machine.Queue, f, r.ctx
	r.timer = time.AfterFunc(time.Hour, func() { r.work(nil) })
	listen(f, r)
	return r
}

// tell changes the machine, and starts what it then asks for.
func (r *Replica) tell(change func(*protocol.Replica)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(r.machine)
	if action := r.step(); action != nil {
		r.running.Go(func() { r.work(action) })
	}
}

// wake has the machine look at its queue, without making the caller wait for it.
func (r *Replica) wake() {
	if r.woken.CompareAndSwap(false, true) {
		go r.work(nil)
	}
}

// work carries out an action, if given one, and then those that follow from it.
func (r *Replica) work(action protocol.Action) {
	for counted := action != nil; ; {
		if action != nil {
			r.perform(action)
		}
		r.mu.Lock()
		if action == nil {
			r.woken.Store(false)
		} else {
			r.machine.Finish(action, time.Now())
			r.gaveUp = r.gaveUp && !r.machine.Status(time.Now()).Connected
		}
		if action = r.step(); action != nil && !counted {
			r.running.Add(1)
			defer r.running.Done()
			counted = true
		}
		if r.mu.Unlock(); action == nil {
			return
		}
	}
}

// step runs the machine, under mu. It starts a goroutine for each action but one, which it returns.
func (r *Replica) step() (first protocol.Action) {
	now := time.Now()
	if at := r.heard.Swap(nil); at != nil {
		r.machine.Hear(*at)
	}
	if r.called.Swap(false) {
		r.machine.HearCall()
	}
	actions, events, wakeAt := r.machine.Next(now)
	for _, action := range actions {
		switch action.(type) {
		case *protocol.CancelFetch:
			r.cancelFetch()
			continue
		case *protocol.Fetch:
			r.fetchCtx, r.cancelFetch = context.WithCancel(r.ctx)
		}
		if first == nil {
			first = action
		} else {
			r.running.Go(func() { r.work(action) })
		}
	}
	// A timer that fires early costs less than moving it for each action.
	if !wakeAt.IsZero() && (wakeAt.Before(r.wakeAt) || !r.wakeAt.After(now)) {
		r.wakeAt = wakeAt
		r.timer.Reset(wakeAt.Sub(now))
	}
	r.announce(events)
	if r.changed != nil {
		close(r.changed)
		r.changed = nil
	}
	return first
}

// eventQueue gives the callback a goroutine of its own, so that it may be slow or call back into the replica.
type eventQueue struct {
	waiting []protocol.Event
	running bool
}

const mostEvents = 256

func (r *Replica) announce(events []protocol.Event) {
	q := &r.events
	if r.config.OnEvent == nil || len(events) == 0 {
		return
	}
	if q.waiting = append(q.waiting, events[:min(len(events), mostEvents-len(q.waiting))]...); q.running {
		return
	}
	r.deliverNextEvent()
}

// deliverNextEvent is called under mu. Each event has its own goroutine, so that a
// callback that calls runtime.Goexit does not stop later events.
func (r *Replica) deliverNextEvent() {
	q := &r.events
	if q.running = len(q.waiting) > 0; !q.running {
		q.waiting = nil
		return
	}
	event := q.waiting[0]
	q.waiting = q.waiting[1:]
	r.running.Go(func() {
		defer func() {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.deliverNextEvent()
		}()
		r.config.OnEvent(event)
	})
}
