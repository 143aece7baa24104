package integration

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func TestGrowth_ReplicasAgreeAndKeepRate(t *testing.T) {
	server, rdb := startParallelServer(t)
	capacity := expect.Scaled(5000)
	var group errgroup.Group
	var replicas []*shared
	var all []string
	for i := range 3 {
		s, keys := openShared(t, server.Client(), bloomsync.CreateIfMissing(uint64(capacity), 0.01)), expect.Named(fmt.Sprint(i), 10*capacity)
		replicas, all = append(replicas, s), append(all, keys...)
	}
	for i, s := range replicas {
		group.Go(func() error {
			expect.OK(t, s.AddBatch(ctx, all[i*10*capacity:][:10*capacity]))
			return s.Flush(ctx)
		})
	}
	expect.OK(t, group.Wait())
	expected := filtertest.NewFilter(all, uint64(capacity), 0.01).Stats()
	for _, s := range replicas {
		assertContainsAfterSync(t, s, all)
		if got := s.Stats(); got.Layers != expected.Layers || got.Bytes != expected.Bytes || got != loadFilter(t, rdb).Stats() {
			t.Errorf("got %+v, and one process alone %+v", got, expected)
		}
	}
	filtertest.AssertFalsePositiveRate(t, loadFilter(t, rdb), 0.01)
	waitForShardCleanup(t, server)
}

func TestGrowth_IgnoresDuplicatesAndFixedFilterReportsFull(t *testing.T) {
	_, rdb := startParallelServer(t)
	s := openShared(t, rdb, bloomsync.CreateIfMissing(5000, 0.01))
	for range 5 {
		addAndFlush(t, s, "key", 5000)
	}
	if stats := s.Stats(); stats.Layers != 1 {
		t.Errorf("%+v", stats)
	}
	expect.OK(t, bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(nil, 1000, 0.01, bloomsync.Fixed())))
	assertContainsAfterSync(t, s, addAndFlush(t, s, "key", 5000))
	if stats := s.Stats(); stats.Layers != 1 || !stats.Full {
		t.Errorf("%+v", stats)
	}
}

// All start from the same count of the layer's keys.
func TestGrowth_ConcurrentLargeRemoteBatchesKeepRate(t *testing.T) {
	const writers, each = 14, 24_000
	server, rdb := startParallelServer(t)
	r := openRemote(t, rdb, bloomsync.CreateIfMissing(8*each, 0.01))
	var counted sync.WaitGroup
	var writing errgroup.Group
	counted.Add(writers)
	for i := range writers {
		client := server.Client()
		writer := openRemote(t, client)
		redistest.Before(t, client, isAppend.Nth(1), func() {
			counted.Done()
			counted.Wait()
		})
		writing.Go(func() error {
			return errors.Join(writer.AddBatch(ctx, expect.Named(fmt.Sprint("writer", i, ":"), each)), writer.Close(ctx))
		})
	}
	expect.OK(t, errors.Join(writing.Wait(), r.Close(ctx)))
	if stats := loadFilter(t, rdb).Stats(); stats.FalsePositiveRate > 0.01 {
		t.Errorf("%+v", stats)
	}
}

func TestGrowth_ManyMirroringWritersKeepRate(t *testing.T) {
	const writers, each = 40, 1000
	for _, kind := range []string{"Remote.AddBatch", "Remote.AddIfNewBatch", "Shared"} {
		t.Run(kind, func(t *testing.T) {
			server, rdb := startSerialServer(t) // so many goroutines would starve the tests beside it
			openRemote(t, rdb, bloomsync.CreateIfMissing(8*each, 0.01))
			var (
				ready   sync.WaitGroup
				writing errgroup.Group
				all     []string
			)
			ready.Add(writers)
			for i := range writers {
				client, keys := server.Client(), expect.Named(fmt.Sprint("writer", i, ":"), each)
				var add func(context.Context) error
				switch kind {
				case "Shared":
					s := openShared(t, client)
					add = func(ctx context.Context) error { return errors.Join(s.AddBatch(ctx, keys), s.Flush(ctx)) }
				case "Remote.AddBatch":
					r := openRemote(t, client)
					add = func(ctx context.Context) error { return r.AddBatch(ctx, keys) }
				default:
					r := openRemote(t, client)
					add = func(ctx context.Context) error { return r.AddIfNewBatch(ctx, keys, make([]bool, each)) }
				}
				all = append(all, keys...)
				// Each has seen the empty layer when the first of them goes on.
				redistest.Before(t, client, isAppend.Nth(1), func() {
					ready.Done()
					ready.Wait()
				})
				writing.Go(func() error { return add(newTimeoutContext(t, 2*time.Minute)) })
			}
			expect.OK(t, writing.Wait())
			expect.OK(t, checkRemoteContainsAll(openRemote(t, rdb), all))
			if stats := loadFilter(t, rdb).Stats(); stats.FalsePositiveRate > 0.01 {
				t.Errorf("%+v", stats)
			}
		})
	}
}

func TestGrowth_RemoteDuplicatesDoNotGrowFullLayer(t *testing.T) {
	_, rdb := startParallelServer(t)
	r, keys := openRemote(t, rdb, bloomsync.CreateIfMissing(1000, 0.01)), expect.Named("key", 1000)
	expect.OK(t, r.AddBatch(ctx, keys))
	trips := redistest.RoundTrips(rdb)
	if expect.OK(t, r.AddBatch(ctx, keys)); trips.Load() > 25 || expect.Must(r.Stats(ctx)).Layers != 1 {
		t.Errorf("%d round trips, %+v", trips.Load(), expect.Must(r.Stats(ctx)))
	}
}

func TestGrowth_DelayedAppendDoesNotOverfillLayer(t *testing.T) {
	const capacity = 100_000
	server, rdb := startParallelServer(t)
	prompt, client := openRemote(t, rdb, bloomsync.CreateIfMissing(capacity, 0.01)), server.Client()
	late, lateKeys := openRemote(t, client), expect.Named("late", 16_000)
	redistest.Before(t, client, isAppend.Nth(1), func() {
		if err := prompt.AddBatch(ctx, expect.Named("prompt", capacity)); err != nil {
			t.Error(err)
		}
	})
	expect.OK(t, errors.Join(late.AddBatch(ctx, lateKeys), late.Close(ctx), prompt.Close(ctx)))
	f := loadFilter(t, rdb)
	filtertest.AssertContainsAll(t, f, lateKeys)
	if stats := f.Stats(); stats.FalsePositiveRate > 0.01 {
		t.Errorf("%+v", stats)
	}
}
