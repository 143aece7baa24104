package integration

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func TestSave_ReplicaReadsOnlyChangedShards(t *testing.T) {
	server, rdb := startParallelServer(t)
	f, proxy := filtertest.NewFilter(expect.Named("key", 100_000), 25_000_000, 0.01), server.Proxy()
	expect.OK(t, bloomsync.Save(ctx, rdb, name, f))
	follower := openShared(t, proxy.Client())
	for round := range 3 {
		keys, before := expect.Named(fmt.Sprint("round", round), 3), proxy.Replied()
		f.AddBatch(keys)
		expect.OK(t, bloomsync.Save(ctx, rdb, name, f))
		assertContainsAfterSync(t, follower, keys)
		if read := proxy.Replied() - before; read > 4*256<<10 {
			t.Errorf("the follower has read %d bytes of %d", read, f.Stats().Bytes)
		}
	}
}

func TestOpen_ConcurrentOpensOverSlowLinkReadFilterOnce(t *testing.T) {
	server, rdb := startParallelServer(t)
	const bytes, rate = 5 << 20, 7 << 20
	processes, keys, proxy := 30, expect.Named("key", 1000), server.Proxy()
	if expect.RaceEnabled {
		processes = 6
	}
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(keys, bytes*8/10, 0.01)))
	proxy.Throttle(rate)
	var group errgroup.Group
	for range processes {
		rdb := redistest.NewClient(t, &redis.Options{Addr: proxy.Addr})
		group.Go(func() error {
			s, err := bloomsync.Open[string](context.Background(), rdb, name, bloomsync.ReadOnly(), bloomsync.MaxStaleness(0))
			if err != nil {
				return err
			}
			defer func() { _ = s.Close(ctx) }()
			return checkContainsAll(s, keys)
		})
	}
	if expect.OK(t, group.Wait()); proxy.Replied() > int64(processes)*bytes*5/4 {
		t.Errorf("%d processes have read %d bytes", processes, proxy.Replied())
	}
}

func TestShared_IdleResourceUsage(t *testing.T) {
	expect.SkipIfShort(t, "it idles for 16 s and cannot run in parallel")
	if expect.RaceEnabled {
		t.Skip("the race detector changes the memory usage that it measures")
	}
	server, rdb := startSerialServer(t)
	const seconds = 9 // so that each filter is audited
	heap := func() int64 {
		var m runtime.MemStats
		runtime.GC()
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int64(m.HeapAlloc + m.StackInuse)
	}
	tenants := make([]*shared, 2000)
	goroutines, memory := runtime.NumGoroutine(), heap()
	for i := range tenants {
		s, err := bloomsync.Open[string](ctx, rdb, fmt.Sprint("tenant", i), bloomsync.CreateIfMissing(10_000, 0.01))
		tenants[i] = closeOnCleanup(t, s, err)
		addAndFlush(t, s, "key", 10)
	}
	time.Sleep(7 * time.Second) // for the last checkpoint
	before := server.Number("stats", "total_commands_processed")
	time.Sleep(seconds * time.Second)
	each := func(total int64) float64 { return float64(total) / float64(len(tenants)) }
	commands := each(int64(server.Number("stats", "total_commands_processed")-before)) / seconds
	running, bytes, bits := each(int64(runtime.NumGoroutine()-goroutines)), each(heap()-memory), float64(tenants[0].Stats().Bytes)
	t.Logf("each: %.2f commands a second, %.2f goroutines, %.0f bytes for %.0f of bits", commands, running, bytes, bits)
	if commands > 1 || running > 1 || bytes > 2*bits+4<<10 || slices.ContainsFunc(tenants, func(s *shared) bool { return s.Status().Doubt != nil }) {
		t.Fail()
	}
}

func TestShared_IgnoresNotificationsFromOtherDatabase(t *testing.T) {
	server, rdb := startParallelServer(t)
	other := redistest.NewClient(t, &redis.Options{Addr: server.Addr, DB: 3})
	busy, idle := openShared(t, rdb, create), openShared(t, other, create)
	waitUntil(t, "the subscription", func() bool { return !idle.Status().Polling })
	trips, start := redistest.RoundTrips(other), time.Now()
	for i := range 2000 {
		addAndFlush(t, busy, fmt.Sprint(i), 1)
	}
	if polls := 5 + 2*int64(time.Since(start).Seconds()); trips.Load() > polls {
		t.Errorf("%d round trips in %v", trips.Load(), time.Since(start))
	}
}

func TestShared_LookupsDoNotAllocate(t *testing.T) {
	s := openShared(t, redistest.Start(t).Client(), create)
	keys, found := expect.Named("key", 100), make([]bool, 100)
	if n := testing.AllocsPerRun(1000, func() { expect.Must(s.Test("key")); expect.OK(t, s.TestBatch(keys, found)) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func BenchmarkSharedAdd(b *testing.B) {
	s := expect.Must(bloomsync.Open[uint64](ctx, redistest.Start(b).Client(), name, bloomsync.CreateIfMissing(1e8, 0.01)))
	b.ReportAllocs()
	b.ResetTimer()
	for key := range uint64(b.N) {
		if err := s.Add(ctx, key); err != nil {
			b.Fatal(err)
		}
	}
	expect.OK(b, s.Flush(ctx))
	b.StopTimer()
	expect.OK(b, s.Close(ctx))
}
