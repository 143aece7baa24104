package integration

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/once"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

const onceLeases = "bloomsync:{f}:lease:once:*"

var errWork = errors.New("the work has failed")

func succeed(context.Context) error { return nil }

// openRemoteAndShared returns a Remote and a Shared of one filter, on clients of their own.
func openRemoteAndShared(t *testing.T, remote, shared *redis.Client, opts ...bloomsync.FilterOption) []bloomsync.Handle[string] {
	return []bloomsync.Handle[string]{openRemote(t, remote, bloomsync.CreateIfMissing(100, 1e-9, opts...)), openShared(t, shared)}
}

func TestOnce_RunsExclusivelyUntilSuccess(t *testing.T) {
	server, rdb := startParallelServer(t)
	handles, keys := append(openRemoteAndShared(t, rdb, server.Client()), openShared(t, server.Client())), expect.Named("job", expect.Scaled(400))
	runs, running := make([]atomic.Int32, len(keys)), make([]atomic.Int32, len(keys))
	var (
		workers      errgroup.Group
		successCount atomic.Int32
	)
	for worker := range 2 * len(handles) {
		workers.Go(func() error {
			for i, key := range keys {
				ran, err := handles[worker/2].Once(ctx, key, func(context.Context) error {
					defer running[i].Add(-1)
					if running[i].Add(1) > 1 {
						t.Errorf("%s runs twice at a time", key)
					}
					if time.Sleep(200 * time.Microsecond); int(runs[i].Add(1)) <= i%3 {
						return errWork
					}
					return nil
				})
				switch {
				case err == nil && ran:
					successCount.Add(1)
				case err == nil && int(runs[i].Load()) <= i%3:
					t.Errorf("%s is skipped before it has succeeded", key)
				case err != nil && (!ran || !errors.Is(err, errWork)):
					return err
				}
			}
			return nil
		})
	}
	expect.OK(t, workers.Wait())
	for i := range keys {
		if n := int(runs[i].Load()); n != i%3+1 {
			t.Fatalf("%s has run %d times, and fails the first %d", keys[i], n, i%3)
		}
	}
	if left := server.Keys(onceLeases); int(successCount.Load()) != len(keys) || len(left) > 0 {
		t.Errorf("%d successes were reported, and %d leases are left", successCount.Load(), len(left))
	}
}

func TestOnce_PresentKeyNeedsNoRoundTrip(t *testing.T) {
	server, _ := startParallelServer(t)
	proxy := server.Proxy()
	s := openShared(t, proxy.Client(), create)
	expect.Must(s.Once(ctx, "key", succeed))
	proxy.Cut()
	defer proxy.Heal()
	if ran, err := s.Once(ctx, "key", succeed); ran || err != nil {
		t.Errorf("%v, %v", ran, err)
	}
	if ran, err := s.Once(ctx, "other", succeed); ran || !errors.Is(err, bloomsync.ErrTryAgain) {
		t.Errorf("without Redis a new key returned %v, %v", ran, err)
	}
}

func TestOnce_ReleasesLeaseOnPanicAndStoresKeyAfterCancel(t *testing.T) {
	server, rdb := startParallelServer(t)
	for i, h := range openRemoteAndShared(t, rdb, server.Client()) {
		key := expect.Named("key", 2)[i]
		func() {
			defer func() {
				if p := recover(); p != "boom" || len(server.Keys(onceLeases)) > 0 {
					t.Errorf("%T: recovered %v, with leases %v", h, p, server.Keys(onceLeases))
				}
			}()
			_, _ = h.Once(ctx, key, func(context.Context) error { panic("boom") })
		}()
		ending, end := context.WithCancel(ctx)
		if ran, err := h.Once(ending, key, func(context.Context) error { end(); return nil }); !ran || err != nil || !loadFilter(t, rdb).Test(key) {
			t.Errorf("%T: %v, %v", h, ran, err)
		}
		end()
		expect.Error(t, expect.ErrorOf(h.Once(ctx, "nil", nil)), bloomsync.ErrInvalid)
		waitUntil(t, "the lease to go", func() bool { return len(server.Keys(onceLeases)) == 0 })
		expect.OK(t, h.Close(ctx))
		expect.Error(t, expect.ErrorOf(h.Once(ctx, "closed", succeed)), bloomsync.ErrClosed)
	}
	if ran, err := openShared(t, rdb, bloomsync.ReadOnly()).Once(ctx, "new", succeed); ran || !errors.Is(err, bloomsync.ErrReadOnly) {
		t.Errorf("read-only: %v, %v", ran, err)
	}
}

func TestOnce_KeepsLeaseDuringLongWorkAndReplace(t *testing.T) {
	server, rdb := startParallelServer(t)
	handles := openRemoteAndShared(t, rdb, server.Client())
	var waiter errgroup.Group
	_, err := handles[0].Once(ctx, "key", func(ctx context.Context) error {
		expect.OK(t, bloomsync.Replace(ctx, rdb, name, expect.Must(bloomsync.New[string](100, 1e-9, bloomsync.Seed(7)))))
		waiter.Go(func() error {
			return expect.ErrorOf(handles[1].Once(context.WithoutCancel(ctx), "key", func(context.Context) error { return errWork }))
		})
		expect.Error(t, expect.ErrorOf(handles[0].Once(newTimeoutContext(t, once.LeaseLife+time.Second), "key", succeed)), context.DeadlineExceeded)
		return ctx.Err()
	})
	expect.OK(t, errors.Join(err, waiter.Wait()))
}

func TestOnce_TakesOverFromDisconnectedProcess(t *testing.T) {
	for i := range 2 {
		t.Run([]string{"Remote", "Shared"}[i], func(t *testing.T) {
			server, _ := startParallelServer(t)
			proxies := []*redistest.Proxy{server.Proxy(), server.Proxy()}
			handles := openRemoteAndShared(t, proxies[0].Client(), proxies[1].Client())
			var successor sync.WaitGroup
			_, err := handles[i].Once(ctx, "key", func(first context.Context) error {
				proxies[i].Cut()
				successor.Go(func() {
					defer proxies[i].Heal()
					if ran, err := handles[1-i].Once(ctx, "key", func(context.Context) error {
						if first.Err() == nil {
							return errors.New("the first has not been told to stop")
						}
						return nil
					}); !ran || err != nil {
						t.Errorf("Once on the second handle returned %v, %v, expected true, nil", ran, err)
					}
				})
				<-first.Done()
				return first.Err()
			})
			expect.Error(t, err, bloomsync.ErrInterrupted)
			successor.Wait()
		})
	}
}

func TestOnce_CancelsWorkOnLeaseLoss(t *testing.T) {
	server, rdb := startParallelServer(t)
	_, err := openShared(t, rdb, create).Once(newTimeoutContext(t, once.LeaseLife-time.Second), "key", func(ctx context.Context) error {
		server.Do("del", server.Keys(onceLeases)[0])
		<-ctx.Done()
		return ctx.Err()
	})
	expect.Error(t, err, bloomsync.ErrInterrupted)
}

func TestOnce_RunsAgainAfterWindow(t *testing.T) {
	const window = 300 * time.Millisecond
	server, rdb := startParallelServer(t)
	handles := openRemoteAndShared(t, rdb, server.Client(), bloomsync.Window(window))
	var began []time.Time
	for i := 0; len(began) < 3; i++ { // repeats do not restart the window
		expect.Must(handles[i%2].Once(newTimeoutContext(t, time.Minute), "key", func(context.Context) error {
			began = append(began, time.Now())
			return nil
		}))
		time.Sleep(5 * time.Millisecond)
	}
	if first, second := began[1].Sub(began[0]), began[2].Sub(began[1]); min(first, second) < window {
		t.Errorf("it ran again after %v and %v", first, second)
	}
}
