package integration

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
	"github.com/bloomsync/bloomsync/internal/remote"
)

// roundTripBarrier holds a client's round trips until it is opened.
type roundTripBarrier struct {
	opened chan struct{}
	trips  atomic.Int64
}

// runConcurrently makes n calls at once, with Redis held up until all have begun. It is not for parallel tests.
func (s *roundTripBarrier) runConcurrently(t *testing.T, n int, call func(i int) error, callback func()) []error {
	defer func(usual time.Duration) { remote.MaxBatchDelay = usual }(remote.MaxBatchDelay)
	remote.MaxBatchDelay = time.Hour
	var wg sync.WaitGroup
	errs := make([]error, n)
	for i := range n {
		if wg.Go(func() { errs[i] = call(i) }); i < 2 { // the first two calls are not coalesced
			waitUntil(t, "a call to reach Redis", func() bool { return s.trips.Load() > int64(i) })
		}
	}
	waitUntil(t, "the others to wait", func() bool {
		stacks := make([]byte, 8<<20)
		return bytes.Count(stacks[:runtime.Stack(stacks, true)], []byte("remote.(*coalescer).run(")) >= n
	})
	time.Sleep(20 * time.Millisecond) // for the last of them to join the batch
	callback()
	close(s.opened)
	wg.Wait()
	return errs
}

func blockRoundTrips(t *testing.T, rdb redis.UniversalClient) *roundTripBarrier {
	s := &roundTripBarrier{opened: make(chan struct{})}
	redistest.Before(t, rdb, redistest.Any, func() {
		s.trips.Add(1)
		<-s.opened
	})
	return s
}

func TestCoalescing_ConcurrentCallsShareRoundTrips(t *testing.T) {
	const callers = 100
	server, _ := startSerialServer(t)
	keys := expect.Named("key", callers)
	expect.OK(t, openRemote(t, server.Client(), bloomsync.CreateIfMissing(10_000, 1e-9)).AddBatch(ctx, keys[:callers/2]))
	wins := make([]atomic.Int32, callers)
	for _, call := range []func(*bloomsync.Remote[string], int) error{
		func(r *bloomsync.Remote[string], i int) error {
			if found, err := r.Test(ctx, keys[i]); err != nil || found != (i < callers/2) {
				return fmt.Errorf("key %d tests %v: %w", i, found, err)
			}
			return nil
		},
		func(r *bloomsync.Remote[string], i int) error {
			won, err := r.AddIfNew(ctx, keys[i|1])
			if won {
				wins[i|1].Add(1)
			}
			return err
		},
		func(r *bloomsync.Remote[string], i int) error { return r.Add(ctx, keys[i]) },
	} {
		rdb := server.Client()
		r := openRemote(t, rdb)
		held := blockRoundTrips(t, rdb)
		expect.OK(t, errors.Join(held.runConcurrently(t, callers, func(i int) error { return call(r, i) }, func() {})...))
		if trips := held.trips.Load(); trips > 15 {
			t.Errorf("%d calls took %d round trips", callers, trips)
		}
	}
	for i := 1; i < callers; i += 2 {
		if n := wins[i].Load(); n > 1 || (n == 1) != (i >= callers/2) {
			t.Errorf("key %d has %d winners", i, n)
		}
	}
	expect.OK(t, checkRemoteContainsAll(openRemote(t, server.Client()), keys))
}

func TestCoalescing_CancelledCallDoesNotAffectOthers(t *testing.T) {
	_, rdb := startSerialServer(t)
	r, keys := openRemote(t, rdb, bloomsync.CreateIfMissing(10_000, 1e-9)), expect.Named("key", 10)
	leaving, leave := context.WithCancel(ctx)
	left := make(chan struct{})
	errs := blockRoundTrips(t, rdb).runConcurrently(t, len(keys), func(i int) error {
		if i == 5 {
			defer close(left)
			return expect.ErrorOf(r.AddIfNew(leaving, keys[i]))
		}
		if won, err := r.AddIfNew(ctx, keys[i]); err != nil || !won {
			return fmt.Errorf("key %d has lost: %w", i, err)
		}
		return nil
	}, func() {
		leave()
		<-left
	})
	expect.OK(t, errors.Join(append(errs[:5:5], errs[6:]...)...))
	if !errors.Is(errs[5], context.Canceled) || errors.Is(errs[5], bloomsync.ErrUndecided) || !expect.Must(r.AddIfNew(ctx, keys[5])) {
		t.Errorf("the call that left before its turn returned %v, or has added its key", errs[5])
	}
}

func TestCoalescing_CorruptShardFailsOnlyItsCalls(t *testing.T) {
	server, rdb := startSerialServer(t)
	r, keys := openRemote(t, rdb, create), expect.Named("key", 60)
	server.Do("del", server.Keys("bloomsync:f:*:3")[0])
	var alone []bool
	for _, key := range keys {
		alone = append(alone, expect.ErrorOf(r.Test(ctx, key)) != nil)
	}
	if n := expect.CountTrue(alone[2:]); n == 0 || n > len(keys)/2 {
		t.Fatalf("%d keys lie in the shard", n)
	}
	for i, err := range blockRoundTrips(t, rdb).runConcurrently(t, len(keys), func(i int) error { return expect.ErrorOf(r.Test(ctx, keys[i])) }, func() {}) {
		if (err != nil) != alone[i] {
			t.Errorf("key %d: %v", i, err)
		}
	}
	rdb = server.Client()
	r, won := openRemote(t, rdb), make([]bool, len(keys))
	for i, err := range blockRoundTrips(t, rdb).runConcurrently(t, len(keys), func(i int) (err error) { won[i], err = r.AddIfNew(ctx, keys[i]); return err }, func() {}) {
		if (err != nil) != alone[i] || won[i] == alone[i] {
			t.Errorf("AddIfNew of key %d: %v, %v", i, won[i], err)
		}
	}
}

func TestCoalescing_HalfOpenConnectionsTimeOutWithoutBlockingOthers(t *testing.T) {
	server, _ := startParallelServer(t)
	proxy := server.Proxy()
	rdb := redistest.NewClient(t, &redis.Options{Addr: proxy.Addr, ContextTimeoutEnabled: true, ReadTimeout: -1, PoolSize: 6})
	r := openRemote(t, rdb, create)
	var held atomic.Int64
	released := make(chan struct{})
	redistest.Before(t, rdb, redistest.Any, func() {
		if held.Add(1) <= 2 {
			<-released
		}
	})
	lookUp := func(limit time.Duration) error { return expect.ErrorOf(r.Test(newTimeoutContext(t, limit), "key")) }
	stuck := []func() error{runInBackground(func() error { return lookUp(time.Minute) }), runInBackground(func() error { return lookUp(time.Minute) })}
	waitUntil(t, "two calls to be stuck", func() bool { return held.Load() == 2 })
	expect.OK(t, lookUp(recoveryTimeout))

	proxy.Mute()
	for range 8 {
		if lookUp(100*time.Millisecond) == nil {
			t.Fatal("a silent server has answered")
		}
	}
	proxy.Heal()
	redistest.WaitUntil(t, recoveryTimeout, func() error { return lookUp(time.Second) })
	proxy.Cut()
	close(released)
	_, _ = stuck[0](), stuck[1]()
}
