package replica

import (
	"context"
	"errors"
	"maps"
	"net"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/retry"
	"github.com/bloomsync/bloomsync/internal/store"
)

// A bell is one Pub/Sub connection that wakes all the replicas of a client.
// XREAD BLOCK would hold a pooled connection for each hash slot, and cannot be
// cancelled. A message is only a hint: replicas also poll, and trust the log alone.
type bell struct {
	client  redis.UniversalClient
	db      int
	changed chan struct{}
	stop    context.CancelFunc
	stopped chan struct{}

	roleCheckedAt atomic.Int64 // in Unix ns

	// Guarded by bells.mu, which comes before a replica's.
	listeners map[string][]*Replica
	heard     map[string]bool // channels whose subscription Redis has confirmed
	toUpdate  map[string]bool // channels that have gained or lost all their listeners
}

var bells = struct {
	mu       sync.Mutex
	byClient map[redis.UniversalClient]*bell
}{byClient: map[redis.UniversalClient]*bell{}}

// listen passes the filter's messages to r until it leaves.
func listen(f *store.Filter, r *Replica) {
	client := f.Client.Universal()
	if !reflect.ValueOf(client).Comparable() {
		client = &struct{ redis.UniversalClient }{client} // a wrapper that cannot be a map key
	}
	bells.mu.Lock()
	defer bells.mu.Unlock()
	b := bells.byClient[client]
	if b == nil {
		b = &bell{
			client: client, db: f.Client.DB, changed: make(chan struct{}, 1), stopped: make(chan struct{}),
			listeners: map[string][]*Replica{}, heard: map[string]bool{}, toUpdate: map[string]bool{},
		}
		bells.byClient[client] = b
		var ctx context.Context
		ctx, b.stop = context.WithCancel(context.Background())
		go b.run(ctx)
	}
	channel := f.Bell()
	r.bell, b.listeners[channel] = b, append(b.listeners[channel], r)
	r.tell(func(m *protocol.Replica) { m.SetHearing(b.heard[channel]) })
	b.update(channel)
}

func (b *bell) leave(r *Replica) {
	channel := r.store.Bell()
	bells.mu.Lock()
	if b.listeners[channel] = slices.DeleteFunc(b.listeners[channel], func(other *Replica) bool { return other == r }); len(b.listeners[channel]) == 0 {
		delete(b.listeners, channel)
		b.update(channel)
	}
	last := len(b.listeners) == 0
	if last {
		delete(bells.byClient, b.client)
	}
	bells.mu.Unlock()
	if last {
		b.stop()
		<-b.stopped
	}
}

func (b *bell) update(channel string) {
	b.toUpdate[channel] = true
	select {
	case b.changed <- struct{}{}:
	default:
	}
}

// roleCheckDue is true for one idle poll a second, among those of all the client's
// replicas. That one asks whether the server is still a master.
func (b *bell) roleCheckDue() bool {
	last, now := b.roleCheckedAt.Load(), time.Now().UnixNano()
	return last == roleInDoubt || time.Duration(now-last).Abs() > time.Second && b.roleCheckedAt.CompareAndSwap(last, now)
}

const roleInDoubt = -1

// noteRole takes the outcome of an exchange that has asked. After a failure, all must ask.
func (b *bell) noteRole(err error) {
	if err != nil {
		b.roleCheckedAt.Store(roleInDoubt)
	} else {
		b.roleCheckedAt.CompareAndSwap(roleInDoubt, time.Now().UnixNano())
	}
}

func (b *bell) run(ctx context.Context) {
	defer close(b.stopped)
	for failures := 0; ctx.Err() == nil; failures++ {
		began := time.Now()
		b.session(ctx)
		bells.mu.Lock()
		for channel := range b.heard {
			b.setHeard(channel, false)
		}
		bells.mu.Unlock()
		if time.Since(began) > silence {
			failures = 0
		}
		pipe.Sleep(ctx, 4*retry.Backoff(failures))
	}
}

// session keeps one connection subscribed to the listeners' channels until it fails.
func (b *bell) session(ctx context.Context) {
	conn, broken := b.client.Subscribe(ctx), make(chan struct{})
	receive := sync.OnceFunc(func() {
		go func() {
			defer close(broken)
			b.receive(ctx, conn)
		}()
	})
	defer func() {
		_ = conn.Close() // which ends receive
		receive()
		<-broken
	}()
	for first := true; ; first = false {
		var added, dropped []string
		bells.mu.Lock()
		if first {
			added = slices.Collect(maps.Keys(b.listeners))
		}
		for channel := range b.toUpdate {
			if b.listeners[channel] == nil {
				dropped = append(dropped, channel)
			} else if !first {
				added = append(added, channel)
			}
		}
		clear(b.toUpdate)
		bells.mu.Unlock()
		if added != nil && conn.Subscribe(ctx, added...) != nil || !first && dropped != nil && conn.Unsubscribe(ctx, dropped...) != nil {
			return
		}
		receive()
		select {
		case <-b.changed:
		case <-broken:
			return
		case <-ctx.Done():
			return
		}
	}
}

// silence is how long a connection may say nothing before it is pinged, and
// again before it is given up as half-open.
const silence = 3 * time.Second

func (b *bell) receive(ctx context.Context, conn *redis.PubSub) {
	for pinged := false; ; {
		message, err := conn.ReceiveTimeout(ctx, silence)
		if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() && !pinged {
			pinged, err = true, conn.Ping(ctx)
		} else {
			pinged = false
		}
		if err != nil {
			return
		}
		bells.mu.Lock()
		switch m := message.(type) {
		case *redis.Subscription:
			b.setHeard(m.Channel, m.Kind == "subscribe")
		case *redis.Message:
			b.ring(m)
		}
		bells.mu.Unlock()
	}
}

// ring does not wait for a replica's lock: one busy filter must not hold up the others.
func (b *bell) ring(message *redis.Message) {
	if db, isCall := store.IsRollCall(message.Payload); isCall {
		if replicas := slices.Clone(b.listeners[message.Channel]); len(replicas) > 0 {
			go answerRoll(message.Payload, replicas, db == b.db)
		}
		return
	}
	at, err := protocol.ParsePosition(message.Payload)
	for _, r := range b.listeners[message.Channel] {
		if message.Payload == store.DamageCall {
			r.called.Store(true)
		} else if err != nil || store.InOtherDatabase(at, b.db) {
			return
		} else {
			r.heard.Store(&at)
		}
		r.wake()
	}
}

func answerRoll(call string, replicas []*Replica, isAsked bool) {
	var answers []store.Presence
	for i := 0; i < len(replicas) && isAsked; i++ {
		s := replicas[i].Status()
		answers = append(answers, store.Presence{Lag: s.Lag, Backlog: s.Backlog, Stale: s.Doubt != nil})
	}
	replicas[0].store.AnswerRoll(replicas[0].ctx, call, answers)
}

func (b *bell) setHeard(channel string, heard bool) {
	if b.heard[channel] = heard; !heard {
		delete(b.heard, channel)
	}
	for _, r := range b.listeners[channel] {
		r.tell(func(m *protocol.Replica) { m.SetHearing(heard) })
	}
}
