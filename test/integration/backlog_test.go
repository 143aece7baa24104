package integration

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func TestBacklog_BlocksOrFailsWhenFull(t *testing.T) {
	server, rdb := startParallelServer(t)
	proxy := server.Proxy()
	waiting, failing := openShared(t, proxy.Client(), create, bloomsync.Backlog(10)), openShared(t, proxy.Client(), bloomsync.Backlog(10), bloomsync.FailWhenFull())
	proxy.Cut()
	keys, others := expect.Named("key", 100), expect.Named("other", 8)
	expect.Error(t, waiting.AddBatch(newTimeoutContext(t, 100*time.Millisecond), keys), context.DeadlineExceeded)
	expect.OK(t, failing.AddBatch(ctx, others))
	expect.Error(t, failing.AddBatch(ctx, []string{"a", "b", "c"}), bloomsync.ErrBacklogFull)
	if a, b := waiting.Status().Backlog, failing.Status().Backlog; a != 10 || b != 8 || expect.Must(failing.Test("a")) {
		t.Errorf("the backlogs are %d and %d", a, b)
	}
	add := runInBackground(func() error { return waiting.AddBatch(ctx, keys) })
	proxy.Heal()
	expect.OK(t, add())
	waitForConvergence(t, rdb, slices.Concat(keys, others))
}

func TestBacklog_SeedChangeRehashesKeysOrFailsPermanently(t *testing.T) {
	server, rdb := startParallelServer(t)
	proxy := server.Proxy()
	s := openShared(t, proxy.Client(), create)
	reseedUnder := func(queued []string, seed uint64) {
		proxy.Cut()
		expect.OK(t, s.AddBatch(ctx, queued))
		expect.OK(t, bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(nil, 10, 0.01, bloomsync.Seed(seed))))
		proxy.Heal()
	}
	few := expect.Named("queued", 1000)
	reseedUnder(few, 1)
	expect.OK(t, s.Flush(ctx))
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), few)

	reseedUnder(expect.Named(strings.Repeat("long", 2000), 1000), 2)
	for range 3 {
		expect.Error(t, s.Flush(ctx), bloomsync.ErrMismatch)
	}
	expect.Error(t, s.Close(ctx), bloomsync.ErrMismatch)
}

func TestBacklog_ConcurrentAddsAreVisibleAndSent(t *testing.T) {
	for _, backlog := range []int{3, 1500, 1 << 20} {
		server := redistest.Start(t)
		s, keys := openShared(t, server.Client(), bloomsync.CreateIfMissing(1000, 1e-6), bloomsync.Backlog(backlog)), expect.Named("key", min(200*backlog, expect.Scaled(200_000)))
		var adding errgroup.Group
		for worker := range 8 {
			adding.Go(func() error {
				for i := worker; i < len(keys); i += 8 {
					if err := s.Add(ctx, keys[i]); err != nil {
						return err
					}
					for _, key := range []string{keys[i], keys[i/16*8+worker]} {
						if found, err := s.Test(key); !found {
							return fmt.Errorf("%s is absent after its Add: %w", key, err)
						}
					}
				}
				return nil
			})
		}
		expect.OK(t, errors.Join(adding.Wait(), s.Flush(ctx)))
		filtertest.AssertContainsAll(t, loadFilter(t, server.Client()), keys)
	}
}

func TestBacklog_ConcurrentAddsFillItExactlyAndSurviveSeedChange(t *testing.T) {
	const backlog = 5000
	server, rdb := startParallelServer(t)
	s, keys := openShared(t, rdb, create, bloomsync.Backlog(backlog), bloomsync.FailWhenFull()), expect.Named("key", 2*backlog)
	held, taken := blockRoundTrips(t, rdb), make([]bool, len(keys))
	var adding sync.WaitGroup
	for worker := range 8 {
		adding.Go(func() {
			for i := worker; i < len(keys); i += 8 {
				taken[i] = s.Add(ctx, keys[i]) == nil
			}
		})
	}
	adding.Wait()
	var queued []string
	for i, key := range keys {
		if taken[i] {
			queued = append(queued, key)
		}
	}
	if len(queued) != backlog {
		t.Errorf("%d keys were taken", len(queued))
	}
	expect.OK(t, bloomsync.Replace(ctx, server.Client(), name, expect.Must(bloomsync.New[string](multiShardCapacity, 0.01, bloomsync.Seed(7)))))
	close(held.opened)
	expect.OK(t, s.Flush(ctx))
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), queued)
}

func TestBacklog_BoundsAddIfNew(t *testing.T) {
	server, rdb := startParallelServer(t)
	const backlog = 100
	waiting := openShared(t, rdb, create, bloomsync.Backlog(backlog))
	failing := openShared(t, rdb, bloomsync.Backlog(backlog), bloomsync.FailWhenFull())
	server.Configure("maxmemory", 1)
	added := map[*shared][]bool{waiting: make([]bool, 10*backlog), failing: make([]bool, backlog)}
	var calls errgroup.Group
	for s, added := range added {
		calls.Go(func() error { return s.AddIfNewBatch(ctx, expect.Named(fmt.Sprint(len(added)), len(added)), added) })
		waitUntil(t, "a queued claim", func() bool { return s.Status().Backlog > 0 })
		if queued := s.Status().Backlog; queued != backlog {
			t.Errorf("Backlog=%d, expected %d", queued, backlog)
		}
	}
	expect.Error(t, failing.Add(ctx, "key"), bloomsync.ErrBacklogFull)
	expect.Error(t, expect.ErrorOf(failing.AddIfNew(ctx, "key")), bloomsync.ErrBacklogFull)
	expect.Error(t, waiting.Add(newTimeoutContext(t, 10*time.Millisecond), "key"), context.DeadlineExceeded)
	server.Configure("maxmemory", 0)
	expect.OK(t, calls.Wait())
	if slices.Contains(added[waiting], false) || slices.Contains(added[failing], false) {
		t.Error("a new key had no winner")
	}
}

func TestBacklog_WithdrawnClaimKeepsLaterClaimsInOrder(t *testing.T) {
	server, rdb := startParallelServer(t)
	s := openShared(t, server.Client(), create)
	expect.Must(s.AddIfNew(ctx, "first"))
	rdb.Do(ctx, "client", "pause", 60_000, "write")
	claimIn := func(ctx context.Context, key string) func() error {
		queued := s.Status().Backlog
		wait := runInBackground(func() error {
			won, err := s.AddIfNew(ctx, key)
			if !won && err == nil {
				return fmt.Errorf("%s had no winner", key)
			}
			return err
		})
		waitUntil(t, "a queued claim", func() bool { return s.Status().Backlog > queued })
		return wait
	}
	cancellable, cancel := context.WithCancel(ctx)
	sent, unsent, later := claimIn(cancellable, "sent"), claimIn(cancellable, "unsent"), claimIn(ctx, "later")
	cancel()
	expect.Error(t, sent(), bloomsync.ErrUndecided)
	if err := unsent(); !errors.Is(err, context.Canceled) || errors.Is(err, bloomsync.ErrUndecided) {
		t.Errorf("a claim that was never sent returned %v", err)
	}
	server.Do("client", "unpause")
	expect.OK(t, errors.Join(later(), s.Flush(ctx)))
	if !expect.Must(s.AddIfNew(ctx, "unsent")) {
		t.Error("the withdrawn key was stored")
	}
}
