package bloomsync

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// confirmTimeout is how long a Guard waits for Redis before it asks the loader instead.
const confirmTimeout = 500 * time.Millisecond

// Guard keeps lookups of keys that do not exist from a loader, such as a
// database query. It never refuses a key that has been flushed: when in doubt,
// as while Redis is down, it asks the loader. It is safe for concurrent use.
type Guard[K Key, V any] struct {
	filter     *Shared[K]
	load       func(context.Context, K) (V, error)
	trustLocal bool
	giveUp     time.Duration // how long Insert waits for Redis before it commits anyway; 0 for never

	mu      sync.Mutex
	pending map[string]*loadCall[V] // by key

	refused, loads, unsure, unsent atomic.Uint64
}

// NewGuard returns a Guard around load. Every writer must make a key known
// before it commits its row, as [Guard.Insert] does.
func NewGuard[K Key, V any](filter *Shared[K], load func(context.Context, K) (V, error), opts ...GuardOption) *Guard[K, V] {
	s := settingsOf(opts, GuardOption.applyGuard)
	g := &Guard[K, V]{filter: filter, load: load, trustLocal: s.trustLocal, pending: map[string]*loadCall[V]{}}
	if s.whileDown {
		g.giveUp = confirmTimeout
	}
	return g
}

// Insert makes key known to every process, runs commit, which should store its
// row, and returns commit's error. The key outlives any rebuild that begins
// meanwhile, however long commit takes. If the key cannot be stored in Redis,
// commit is not run; see [CommitWhileDown]. It waits for two round trips.
func (g *Guard[K, V]) Insert(ctx context.Context, key K, commit func(context.Context) error) error {
	return g.InsertBatch(ctx, []K{key}, commit)
}

// InsertBatch is Insert for the keys of one transaction. commit must not change them.
func (g *Guard[K, V]) InsertBatch(ctx context.Context, keys []K, commit func(context.Context) error) error {
	if commit == nil {
		return fault.New(ErrInvalid, "the commit function is nil")
	}
	unsent, err := g.filter.replica.Insert(ctx, probe.KeysOf(g.filter.keys, keys), g.giveUp, commit)
	if unsent {
		g.unsent.Add(1)
	}
	return err
}

// Get returns [ErrAbsent] if the filter rules key out, and else what the loader
// returns. Concurrent Gets of one key share one load and its value, but none takes
// an error from a load that began before it. A "no" is confirmed by a round trip,
// which concurrent Gets share; see [TrustLocal].
func (g *Guard[K, V]) Get(ctx context.Context, key K) (value V, err error) {
	found, err := g.filter.Test(key)
	if !found && !g.trustLocal {
		confirming, cancel := context.WithTimeout(ctx, confirmTimeout)
		found, err = g.filter.TestFresh(confirming, key)
		cancel()
	}
	switch {
	case !found:
		g.refused.Add(1)
		return value, ErrAbsent
	case ctx.Err() != nil:
		return value, context.Cause(ctx)
	case err != nil:
		g.unsure.Add(1)
	}
	return g.loadOnce(ctx, key)
}

// loadCall is one call of the loader, which concurrent Gets share.
type loadCall[V any] struct {
	done      chan struct{} // closed once the fields below are set
	value     V
	err       error
	cancelled bool   // its caller's context had ended, so it is no answer for the others
	panicText string // raised again in each caller, where a server can recover it
}

var errLoaderExited = errors.New("bloomsync: the guard's loader called runtime.Goexit")

func (g *Guard[K, V]) loadOnce(ctx context.Context, key K) (value V, err error) {
	name, key := detach(g.filter.keys, key)
	for isFirstAttempt := true; ctx.Err() == nil; isFirstAttempt = false {
		g.mu.Lock()
		call, wasPending := g.pending[name]
		if !wasPending {
			call = &loadCall[V]{done: make(chan struct{}), err: errLoaderExited}
			g.pending[name] = call
			go g.runLoader(ctx, name, key, call)
		}
		g.mu.Unlock()
		select {
		case <-ctx.Done():
		case <-call.done:
			if call.panicText != "" {
				panic(call.panicText)
			}
			// An earlier load may have missed a row that was committed before this Get.
			beganEarlier := isFirstAttempt && wasPending
			if call.err == nil || !call.cancelled && !beganEarlier {
				return call.value, call.err
			}
		}
	}
	return value, context.Cause(ctx)
}

func (g *Guard[K, V]) runLoader(ctx context.Context, name string, key K, call *loadCall[V]) {
	defer func() {
		if p := recover(); p != nil {
			call.panicText = fmt.Sprintf("%v\n\n%s", p, debug.Stack())
		}
		g.mu.Lock()
		delete(g.pending, name)
		g.mu.Unlock()
		close(call.done)
	}()
	g.loads.Add(1)
	call.value, call.err = g.load(ctx, key)
	call.cancelled = call.err != nil && ctx.Err() != nil
}

// GuardStats counts what a [Guard] has done.
type GuardStats struct {
	// Refused is the Gets that were kept from the loader.
	Refused uint64
	// Loads is the calls of the loader.
	Loads uint64
	// Unsure is the Gets let through only because the filter could not trust its "no".
	Unsure uint64
	// Unsent is the Inserts that went ahead while Redis was out of reach; see [CommitWhileDown].
	Unsent uint64
}

// Stats returns the counts since NewGuard.
func (g *Guard[K, V]) Stats() GuardStats {
	return GuardStats{g.refused.Load(), g.loads.Load(), g.unsure.Load(), g.unsent.Load()}
}
