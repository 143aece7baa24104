package integration

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func TestSnapshot_EveryTopology(t *testing.T) {
	t.Parallel()
	for topology, start := range map[string]func(*testing.T) redis.UniversalClient{
		"standalone": func(t *testing.T) redis.UniversalClient { return redistest.Start(t).Client() },
		"RESP2": func(t *testing.T) redis.UniversalClient {
			return redistest.NewClient(t, &redis.Options{Addr: redistest.Start(t).Addr, Protocol: 2})
		},
		"Sentinel": func(t *testing.T) redis.UniversalClient { return redistest.StartSentinel(t).Client() },
		"Cluster":  func(t *testing.T) redis.UniversalClient { return redistest.StartCluster(t, false).Client(false) },
	} {
		t.Run(topology, func(t *testing.T) {
			t.Parallel()
			rdb := start(t)
			first, second, third := expect.Named("first", 50_000), expect.Named("second", 1000), expect.Named("third", 5000)
			expect.Error(t, getLoadError(rdb), bloomsync.ErrNotFound)

			f := filtertest.NewFilter(first, 5*multiShardCapacity, 0.01)
			expect.OK(t, bloomsync.Save(ctx, rdb, name, f))
			if !bytes.Equal(expect.Must(loadFilter(t, rdb).MarshalBinary()), expect.Must(f.MarshalBinary())) {
				t.Fatal("the loaded filter differs")
			}
			expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(second, 5*multiShardCapacity, 0.01)))
			filtertest.AssertContainsAll(t, loadFilter(t, rdb), first, second)
			info := expect.Must(bloomsync.Verify(ctx, rdb, name))
			if info.Bytes != f.Stats().Bytes || info.EstimatedKeys < 45_000 || info.EstimatedKeys > 57_000 ||
				topology == "Cluster" && len(info.ShardsPerNode) != 3 {
				t.Errorf("%+v", info)
			}

			expect.OK(t, bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(third, 100, 1e-9, bloomsync.Seed(7))))
			filtertest.AssertContainsAll(t, loadFilter(t, rdb), third)
			filtertest.AssertContainsNone(t, loadFilter(t, rdb), first)
			if names := expect.Must(bloomsync.List(ctx, rdb)); !slices.Equal(names, []string{name}) {
				t.Errorf("List returned %q", names)
			}

			expect.OK(t, bloomsync.Delete(ctx, rdb, name))
			expect.OK(t, bloomsync.Delete(ctx, rdb, name))
			expect.Error(t, getLoadError(rdb), bloomsync.ErrNotFound)
			expect.Error(t, expect.ErrorOf(bloomsync.Inspect(ctx, rdb, name)), bloomsync.ErrNotFound)
			if n := expect.Must(rdb.DBSize(ctx).Result()); n != 1 || len(expect.Must(bloomsync.List(ctx, rdb))) > 0 {
				t.Errorf("%d keys are left, expected only the tombstone", n)
			}
		})
	}
}

func TestSnapshot_ArbitraryFilterNames(t *testing.T) {
	t.Parallel()
	rdb := redistest.StartCluster(t, false).Client(false)
	names := []string{"a", "{a}", "}", "{", "{}", "a}:meta", "*", "a*", "[a]?", "%7B", "a:b", "a b\r\n", "\xff\x00", "名前", `"'\`, strings.Repeat("n", 1024)}
	for _, name := range names {
		for range 2 {
			expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter([]string{name}, 100, 1e-6)))
		}
	}
	if listed := expect.Must(bloomsync.List(ctx, rdb)); !slices.Equal(listed, slices.Sorted(slices.Values(names))) {
		t.Errorf("List returned %q", listed)
	}
	for _, name := range names {
		if f := expect.Must(bloomsync.Load[string](ctx, rdb, name)); !f.Test(name) || filtertest.CountPresent(f, names) != 1 {
			t.Errorf("%q has other keys than its own", name)
		}
		expect.OK(t, bloomsync.Delete(ctx, rdb, name))
	}
}

func TestSnapshot_ConcurrentSavesKeepAllKeys(t *testing.T) {
	server, rdb := startParallelServer(t)
	var (
		group errgroup.Group
		all   [][]string
	)
	for i := range 8 {
		keys := expect.Named(fmt.Sprint(i), 100+i/6*i*i*200) // two have grown
		all = append(all, keys)
		group.Go(func() error { return bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(keys, 1000, 1e-4)) })
	}
	expect.OK(t, group.Wait())
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), all...)
	waitForShardCleanup(t, server)
}

func TestSnapshot_CancelledTransferKeepsOldFilter(t *testing.T) {
	server, rdb := startParallelServer(t)
	old, next := expect.Named("old", 10_000), expect.Named("next", 10_000)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(old, 3*multiShardCapacity, 0.01)))
	f := filtertest.NewFilter(next, 3*multiShardCapacity, 0.01)
	for i, write := range []func(context.Context, redis.UniversalClient, string, *bloomsync.Filter[string], ...bloomsync.SaveOption) error{bloomsync.Replace[string], bloomsync.Save[string]} {
		cancelled, cancel := context.WithCancel(ctx)
		expect.Error(t, write(cancelled, rdb, name, f, bloomsync.Progress(func(uint64, uint64) { cancel() })), context.Canceled)
		cancel()
		filtertest.AssertContainsAll(t, loadFilter(t, rdb), old)
		waitForShardCleanup(t, server)
		if i == 0 {
			filtertest.AssertContainsNone(t, loadFilter(t, rdb), next)
		}
	}
}

func TestSnapshot_AbandonedUploadIsSweptAndCannotCommit(t *testing.T) {
	server, rdb := startParallelServer(t)
	old := expect.Named("old", 100)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(old, 1000, 0.01)))
	stalled := server.Client()
	commit := pauseAt(t, stalled, isCommit)
	replace := runInBackground(func() error {
		return bloomsync.Replace(ctx, stalled, name, filtertest.NewFilter(nil, multiShardCapacity, 0.01))
	})
	commit.await(t)
	const layers = "bloomsync:{f}:layers"
	for id, record := range expect.Must(rdb.HGetAll(ctx, layers).Result()) {
		shards, _, _ := strings.Cut(record, ":")
		server.Do("hset", layers, id, shards+":2") // as if its minute had passed
	}
	openShared(t, rdb)
	waitForShardCleanup(t, server)
	if commit.release(); replace() == nil {
		t.Error("a swept upload was committed")
	}
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), old)
}

func TestSnapshot_CommitIsIdempotent(t *testing.T) {
	server, rdb := startParallelServer(t)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, 1000, 0.01)))
	s := openShared(t, rdb)
	var between []string
	repeating := server.Client()
	redistest.Intercept(t, repeating, isCommit.Nth(1), func(send func() error) error {
		expect.OK(t, send())
		expect.OK(t, s.Sync(ctx))
		between = addAndFlush(t, s, "between", 5000) // which also commits a new layer
		return send()
	})
	expect.OK(t, bloomsync.Replace(ctx, repeating, name, filtertest.NewFilter(nil, 1000, 0.01)))
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), between)
}

func TestSnapshot_LoadDuringReplaceIsAtomic(t *testing.T) {
	server, rdb := startParallelServer(t)
	old, next := expect.Named("old", 10_000), expect.Named("next", 10_000)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(old, multiShardCapacity, 0.01)))
	loader := server.Client()
	redistest.Before(t, loader, isShardRead.Nth(9), func() {
		expect.OK(t, bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(next, multiShardCapacity, 0.01)))
	})
	f := loadFilter(t, loader)
	filtertest.AssertContainsAll(t, f, next)
	filtertest.AssertContainsNone(t, f, old)
}

func TestSnapshot_ProgressReachesTotal(t *testing.T) {
	_, rdb := startParallelServer(t)
	f := filtertest.NewFilter(nil, multiShardCapacity, 0.01)
	var reports []uint64
	progress := bloomsync.Progress(func(done, total uint64) {
		if reports = append(reports, done); total != f.Stats().Bytes {
			t.Errorf("the total is %d", total)
		}
	})
	for _, transfer := range []func() error{
		func() error { return bloomsync.Save(ctx, rdb, name, f, progress) },
		func() error { return bloomsync.Save(ctx, rdb, name, f, progress) },
		func() error { return expect.ErrorOf(bloomsync.Load[string](ctx, rdb, name, progress)) },
		func() error { return openShared(t, rdb, progress).Close(ctx) },
	} {
		reports = nil
		if expect.OK(t, transfer()); len(reports) < 10 || !slices.IsSorted(reports) || reports[len(reports)-1] != f.Stats().Bytes {
			t.Errorf("reports: %v", reports)
		}
	}
}

func TestInspect_ReportsLayerOverfilledBySave(t *testing.T) {
	_, rdb := startParallelServer(t)
	addAndFlush(t, openShared(t, rdb, bloomsync.CreateIfMissing(1000, 0.01)), "logged", 1000)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(expect.Named("saved", 1000), 1000, 0.01)))
	if got, expected := expect.Must(bloomsync.Inspect(ctx, rdb, name)).FalsePositiveRate, loadFilter(t, rdb).Stats().FalsePositiveRate; got < expected/2 {
		t.Errorf("Inspect returned a rate of %v, and Load %v", got, expected)
	}
}
