package integration

import (
	"context"
	"errors"
	"fmt"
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

func TestStartMirroring_WithConcurrentWriters(t *testing.T) {
	for description, create := range map[string]bloomsync.OpenOption{
		"large": create, "growing": bloomsync.CreateIfMissing(100, 0.01), "window": bloomsync.CreateIfMissing(1e4, 0.01, bloomsync.Window(time.Hour)),
	} {
		t.Run(description, func(t *testing.T) {
			server, rdb := startParallelServer(t)
			expect.Error(t, bloomsync.StartMirroring(ctx, rdb, name), bloomsync.ErrNotFound)
			a, b := startWriter(t, openShared(t, rdb, create), "a", 50), startWriter(t, openShared(t, server.Client()), "b", 3)
			a.waitForProgress(t)
			expect.OK(t, bloomsync.StartMirroring(newTimeoutContext(t, time.Minute), rdb, name))
			r := openRemote(t, rdb)
			for range 3 {
				expect.OK(t, checkRemoteContainsAll(r, a.acknowledged(), b.acknowledged()))
				a.waitForProgress(t)
				b.waitForProgress(t)
			}
			expect.OK(t, r.Add(ctx, "remote"))
			waitForConvergence(t, rdb, slices.Concat(a.finish(), b.finish(), []string{"remote"}), a.replica, b.replica)
		})
	}
}

func TestStartMirroring_FailureDoesNotBlockWriters(t *testing.T) {
	server, rdb := startParallelServer(t)
	s := openShared(t, rdb, create)
	keys := addAndFlush(t, s, "before", 100)
	for failAt, failed := int64(1), true; failed; failAt++ {
		client, trips := server.Client(), new(atomic.Int64)
		redistest.Intercept(t, client, redistest.Any, func(send func() error) error {
			if trips.Add(1) >= failAt {
				return redis.ErrClosed
			}
			return send()
		})
		failed = bloomsync.StartMirroring(newTimeoutContext(t, time.Minute), client, name) != nil
		server.Do("del", "bloomsync:{f}:lease:checkpoint") // as when it has run out
		keys = append(keys, addAndFlush(t, s, fmt.Sprint("after", failAt), 10)...)
	}
	expect.OK(t, checkRemoteContainsAll(openRemote(t, rdb), keys))
}

func TestMirror_EnabledByRebuildDuringWritesAndClaims(t *testing.T) {
	server, rdb := startParallelServer(t)
	s := openShared(t, rdb, bloomsync.CreateIfMissing(100_000, 1e-6))
	rows, w := addAndFlush(t, s, "row", 10_000), startWriter(t, openShared(t, server.Client()), "live", 10)
	expect.OK(t, s.Rebuild(ctx, newSourceWithHook(rows, func(context.Context) error {
		rows = append(rows, w.acknowledged()...)
		return nil
	}), noGrace))

	// Two claimers race for each key. Those that they claim before the scan are in it.
	var (
		claimers errgroup.Group
		winners  [1 << 16]atomic.Int32
		reached  atomic.Int32
		stop     atomic.Bool
	)
	claimed := expect.Named("claimed", len(winners))
	claim := func(claimer *shared) func() error {
		return func() error {
			for i := int32(0); !stop.Load() && int(i) < len(claimed); i++ {
				won, err := claimer.AddIfNew(ctx, claimed[i])
				if reached.Store(i); won {
					winners[i].Add(1)
				} else if err != nil {
					return err
				}
			}
			return nil
		}
	}
	a, b := openShared(t, server.Client()), openShared(t, server.Client())
	expect.OK(t, s.Rebuild(ctx, func(ctx context.Context, add func(string)) error {
		w.waitForProgress(t)
		claimers.Go(claim(a))
		claimers.Go(claim(b))
		return newSource(slices.Concat(rows, w.acknowledged()))(ctx, add)
	}, noGrace, bloomsync.Mirror()))
	remote, before := openRemote(t, rdb), reached.Load()
	if !inspectFilter(rdb).Mirrored {
		t.Error("the filter is not mirrored")
	}
	expect.OK(t, checkRemoteContainsAll(remote, rows, w.acknowledged(), claimed[:before]))
	w.waitForProgress(t)
	waitUntil(t, "further claims", func() bool { return reached.Load() > before+10 })
	stop.Store(true)
	expect.OK(t, claimers.Wait())
	expect.OK(t, checkRemoteContainsAll(remote, w.finish()))
	for i := range reached.Load() {
		if n := winners[i].Load(); n != 1 {
			t.Fatalf("key %d has %d winners", i, n)
		}
	}
}

func TestMirror_SharedWriterSurvivesFullLogAndReplace(t *testing.T) {
	server, rdb := startParallelServer(t)
	writing := server.Client()
	s := openShared(t, writing, bloomsync.CreateIfMissing(20_000, 0.01), bloomsync.Mirror())
	// Maintenance gets the lease only when the log is full, and must not then need a follower that waits for it.
	redistest.Before(t, writing, isScript("bloomsync:{f}:lease:checkpoint", 1, 0), func() { time.Sleep(300 * time.Millisecond) })
	expect.OK(t, s.AddBatch(ctx, slices.Repeat(expect.Named("key", 1000), 200)))
	expect.OK(t, s.Flush(newTimeoutContext(t, time.Minute)))

	expect.OK(t, bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(nil, 1000, 1e-9)))
	expect.OK(t, s.Sync(ctx))
	expect.OK(t, checkRemoteContainsAll(openRemote(t, rdb), addAndFlush(t, s, "wide", 1)))
}

func TestMirror_WritersCheckpointLightWrites(t *testing.T) {
	t.Parallel()
	for kind, open := range map[string]func(*testing.T, *redis.Client) handle{
		"Remote": func(t *testing.T, rdb *redis.Client) handle { return openRemote(t, rdb, create) },
		"Shared": func(t *testing.T, rdb *redis.Client) handle { return openShared(t, rdb, create, bloomsync.Mirror()) },
	} {
		t.Run(kind, func(t *testing.T) {
			server, rdb := startParallelServer(t)
			h := open(t, rdb)
			expect.OK(t, errors.Join(h.Add(ctx, "key"), h.Flush(ctx)))
			waitForCheckpoint(t, rdb)
			if stats := server.Info("commandstats", "cmdstat_bitop"); stats != "" {
				t.Errorf("one key was sent as a whole shard: %s", stats)
			}
			server.Do("del", logKey)
			expect.OK(t, checkRemoteContainsAll(openRemote(t, server.Client()), []string{"key"}))
		})
	}
}
