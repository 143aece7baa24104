package integration

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// handle is what Shared and Remote have in common.
type handle interface {
	Add(context.Context, string) error
	AddBatch(context.Context, []string) error
	TestFresh(context.Context, string) (bool, error)
	Flush(context.Context) error
	Sync(context.Context) error
	Close(context.Context) error
	AddIfNew(context.Context, string) (bool, error)
	AddIfNewBatch(context.Context, []string, []bool) error
}

// assertOneWinner has every handle claim every key, singly and in batches.
func assertOneWinner(t *testing.T, keys []string, handles ...handle) {
	t.Helper()
	wins := make([]atomic.Int32, len(keys))
	var group errgroup.Group
	for worker := range 2 * len(handles) {
		group.Go(func() (err error) {
			handle, rng := handles[worker/2], rand.New(rand.NewPCG(uint64(worker), 0))
			for i := 0; i < len(keys) && err == nil; {
				added := make([]bool, min(len(keys)-i, 1+rng.IntN(2)*rng.IntN(60)))
				if len(added) == 1 {
					added[0], err = handle.AddIfNew(ctx, keys[i])
				} else {
					err = handle.AddIfNewBatch(ctx, keys[i:i+len(added)], added)
				}
				for _, won := range added {
					if won {
						wins[i].Add(1)
					}
					i++
				}
			}
			return err
		})
	}
	expect.OK(t, group.Wait())
	for i := range wins {
		if n := wins[i].Load(); n != 1 {
			t.Fatalf("%s has %d winners", keys[i], n)
		}
	}
	for _, h := range handles {
		if expect.OK(t, errors.Join(h.Flush(ctx), h.Sync(ctx))); !expect.Must(h.TestFresh(ctx, keys[0])) {
			t.Errorf("%T lacks a claimed key", h)
		}
	}
}

func TestAddIfNew_OneWinnerAcrossProcesses(t *testing.T) {
	server, rdb := startParallelServer(t)
	small := bloomsync.CreateIfMissing(200, 1e-9)
	keys := expect.Named("key", expect.Scaled(20_000))
	assertOneWinner(t, keys, openShared(t, rdb, small), openShared(t, server.Client()), openShared(t, server.Client(), bloomsync.Backlog(7)))
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), keys)

	s, added := openShared(t, rdb), make([]bool, 4)
	expect.OK(t, s.Add(ctx, "added"))
	if expect.OK(t, s.AddIfNewBatch(ctx, []string{"twice", "added", "twice", "once"}, added)); !slices.Equal(added, []bool{true, false, false, true}) {
		t.Errorf("got %v", added)
	}
}

func TestAddIfNew_OneWinnerAcrossRemoteAndShared(t *testing.T) {
	server, rdb := startParallelServer(t)
	first := openRemote(t, rdb, bloomsync.CreateIfMissing(100, 1e-9))
	assertOneWinner(t, expect.Named("key", 3000), first, openRemote(t, server.Client()), openShared(t, server.Client()))
}

func TestAddIfNew_SoleCallerWinsDespiteRetry(t *testing.T) {
	server, rdb := startParallelServer(t)
	repeat := func(send func() error) error { return errors.Join(send(), send()) }
	loseReply := func(send func() error) error { return errors.Join(send(), io.ErrUnexpectedEOF) }
	for _, c := range []struct {
		match    redistest.Match
		fault    func(func() error) error
		isRemote bool
	}{{isAppend, repeat, false}, {isAppend.Nth(2), loseReply, false}, {isAppend, repeat, true}, {isAppend.Nth(2), loseReply, true}} {
		expect.OK(t, bloomsync.Delete(ctx, rdb, name))
		faulty := server.Client()
		var s handle = openRemote(t, faulty, create)
		if !c.isRemote {
			s = openShared(t, faulty)
		}
		expect.Must(s.AddIfNew(ctx, "loads the scripts"))
		redistest.Intercept(t, faulty, c.match, c.fault)
		for _, key := range expect.Named("key", 5) {
			if !expect.Must(s.AddIfNew(ctx, key)) || expect.Must(s.AddIfNew(ctx, key)) {
				t.Fatalf("%s did not win exactly once", key)
			}
		}
		expect.OK(t, s.Close(ctx))
	}
}

func TestAddIfNew_ReloadDuringClaimReturnsError(t *testing.T) {
	server, rdb := startParallelServer(t)
	faulty := server.Client()
	s, other := openShared(t, faulty, create), openShared(t, rdb)
	addAndFlush(t, s, "loads the scripts", 1)
	redistest.Intercept(t, faulty, isAppend.Nth(1), func(send func() error) error {
		expect.OK(t, send())
		forceCheckpoint(t, other)
		forceCheckpoint(t, other)
		return io.ErrUnexpectedEOF
	})
	expect.Error(t, expect.ErrorOf(s.AddIfNew(newTimeoutContext(t, 10*time.Minute), "key")), bloomsync.ErrStale)
	assertContainsAfterSync(t, s, []string{"key"})
}

func TestAddIfNew_MirroredClaimSurvivesOutage(t *testing.T) {
	server, _ := startParallelServer(t)
	proxy := server.Proxy()
	s := openShared(t, proxy.Client(), create, bloomsync.Mirror())
	proxy.Cut()
	defer time.AfterFunc(2500*time.Millisecond, proxy.Heal).Stop()
	if won, err := s.AddIfNew(ctx, "key"); !won || err != nil {
		t.Errorf("got %v, %v", won, err)
	}
}

// The first caller has found the key absent, and its append is delayed while a second caller claims it.
func TestAddIfNew_DelayedRemoteClaimLosesToEarlierEntry(t *testing.T) {
	t.Parallel()
	type action func(t *testing.T, rdb *redis.Client, r *bloomsync.Remote[string])
	grow := func(t *testing.T, _ *redis.Client, r *bloomsync.Remote[string]) {
		expect.OK(t, r.AddBatch(ctx, expect.Named("filler", 3000)))
	}
	rotate := func(t *testing.T, _ *redis.Client, r *bloomsync.Remote[string]) {
		time.Sleep(2100 * time.Millisecond) // a period
		expect.OK(t, r.Add(ctx, "rotates"))
	}
	replace := func(t *testing.T, rdb *redis.Client, _ *bloomsync.Remote[string]) {
		expect.OK(t, bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(nil, 1000, 1e-9)))
	}
	checkpoint := func(t *testing.T, rdb *redis.Client, _ *bloomsync.Remote[string]) { waitForCheckpoint(t, rdb) }
	skip := func(*testing.T, *redis.Client, *bloomsync.Remote[string]) {}
	for description, c := range map[string]struct {
		window        time.Duration
		before, after action // the second claim
	}{
		"same state": {0, skip, skip}, "checkpoint": {0, skip, checkpoint}, "growth before": {0, grow, skip}, "growth after": {0, skip, grow},
		"replace": {0, replace, skip}, "rotations": {8 * time.Second, rotate, rotate},
	} {
		t.Run(description, func(t *testing.T) {
			server, rdb := startParallelServer(t)
			delayed := server.Client()
			first, second := openRemote(t, delayed, bloomsync.CreateIfMissing(1000, 1e-9, bloomsync.Window(c.window))), openRemote(t, rdb)
			expect.Must(first.AddIfNew(ctx, "loads the scripts"))
			var secondWon bool
			redistest.Before(t, delayed, isAppend.Nth(1), func() {
				c.before(t, rdb, second)
				secondWon = expect.Must(second.AddIfNew(ctx, "contested"))
				c.after(t, rdb, second)
			})
			won := make([]bool, 3)
			expect.OK(t, first.AddIfNewBatch(ctx, []string{"contested", "own", "own"}, won))
			if !secondWon || !slices.Equal(won, []bool{false, true, false}) {
				t.Errorf("the first caller got %v and the second %v, expected [false true false] and true", won, secondWon)
			}
		})
	}
}
