package integration

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// runFaultUnderLoad runs fault while two replicas write and watch their own keys. Then
// Redis and both replicas must converge with no further call.
func runFaultUnderLoad(t *testing.T, client func() redis.UniversalClient, fault func(writers []*writer), opts ...bloomsync.OpenOption) {
	var (
		replicas []*shared
		writers  []*writer
		watchers []func() error
	)
	watching, stop := context.WithCancel(ctx)
	defer stop()
	for i := range 2 {
		s := openShared(t, client(), append(opts, bloomsync.CreateIfMissing(multiShardCapacity/2, 0.01))...)
		w := startWriter(t, s, fmt.Sprint("writer", i, "/"), 20)
		w.waitForProgress(t)
		replicas, writers = append(replicas, s), append(writers, w)
		watchers = append(watchers, runInBackground(func() error {
			for ; watching.Err() == nil; time.Sleep(20 * time.Millisecond) {
				keys := w.acknowledged()
				found := make([]bool, len(keys))
				_ = s.TestBatch(keys, found) // an error is allowed, a "no" is not
				if err := checkAllFound(keys, found, nil); err != nil {
					return err
				}
			}
			return nil
		}))
	}
	bulk := addAndFlush(t, replicas[0], "bulk", expect.Scaled(30_000))
	fault(writers)
	for _, w := range writers {
		w.waitForProgress(t)
	}
	waitForConvergence(t, client(), slices.Concat(bulk, writers[0].finish(), writers[1].finish()), replicas...)
	stop()
	for _, watcher := range watchers {
		expect.OK(t, watcher())
	}
}

func setMaxMemory(server *redistest.Server, policy string, share float64) {
	server.Configure("maxmemory-policy", policy, "maxmemory", int(share*float64(server.Number("memory", "used_memory"))))
}

func TestFaults_StandaloneServerUnderLoad(t *testing.T) {
	t.Parallel()
	for description, fault := range map[string]func(*testing.T, *redistest.Server, *redistest.Proxy, []*writer){
		"kill -9 and an empty restart": func(_ *testing.T, s *redistest.Server, _ *redistest.Proxy, _ []*writer) {
			s.Kill()
			time.Sleep(time.Second)
			s.Restart()
		},
		"FLUSHALL, again and again": func(_ *testing.T, s *redistest.Server, _ *redistest.Proxy, _ []*writer) {
			for pause := range 30 {
				s.Do("flushall")
				time.Sleep(time.Duration(pause) * time.Millisecond)
			}
		},
		"SCRIPT FLUSH": func(t *testing.T, s *redistest.Server, _ *redistest.Proxy, writers []*writer) {
			for range 20 {
				s.Do("script", "flush")
				writers[0].waitForProgress(t)
			}
		},
		"LRU eviction": func(t *testing.T, s *redistest.Server, _ *redistest.Proxy, _ []*writer) {
			// Only keys with a TTL go. If the log went with a shard, neither writer might have read all of it.
			setMaxMemory(s, "volatile-lru", 1.2)
			shard := listShardKeys(s)[0]
			for i := 0; s.Admin.Expire(ctx, shard, time.Hour).Val() && i < 100_000; i++ {
				s.Admin.Set(ctx, fmt.Sprint("cached", i), make([]byte, 100_000), time.Hour)
			}
			if s.Configure("maxmemory", 0); s.Number("stats", "evicted_keys") == 0 {
				t.Fatal("nothing was evicted")
			}
		},
		"maxmemory with noeviction": func(t *testing.T, s *redistest.Server, _ *redistest.Proxy, writers []*writer) {
			setMaxMemory(s, "noeviction", 0.3)
			time.Sleep(time.Second)
			filtertest.AssertContainsAll(t, loadFilter(t, s.Admin), writers[0].acknowledged())
			late := openShared(t, s.Admin)
			expect.OK(t, late.Add(ctx, "key"))
			if err := late.Flush(newTimeoutContext(t, time.Second)); err == nil || !strings.Contains(err.Error(), "OOM") {
				t.Errorf("Flush returned %v", err)
			}
			expect.OK(t, late.Sync(ctx))
			s.Configure("maxmemory", 0)
		},
		"cut connections": func(_ *testing.T, _ *redistest.Server, p *redistest.Proxy, _ []*writer) {
			for pause := range 20 {
				p.Cut()
				time.Sleep(time.Duration(pause) * 5 * time.Millisecond)
				p.Heal()
				time.Sleep(30 * time.Millisecond)
			}
		},
		"slow connections": func(t *testing.T, _ *redistest.Server, p *redistest.Proxy, writers []*writer) {
			p.Slow(50 * time.Millisecond)
			writers[0].waitForProgress(t)
			p.Slow(300 * time.Millisecond) // replies now come after the read timeout
			time.Sleep(2 * time.Second)
			p.Heal()
		},
		"half-open connections": func(_ *testing.T, _ *redistest.Server, p *redistest.Proxy, _ []*writer) {
			p.Mute()
			time.Sleep(2 * time.Second)
			p.Heal()
		},
	} {
		for mode, opts := range map[string][]bloomsync.OpenOption{"": nil, ", mirrored": {bloomsync.Mirror()}} {
			t.Run(description+mode, func(t *testing.T) {
				server, _ := startParallelServer(t)
				proxy := server.Proxy()
				runFaultUnderLoad(t, func() redis.UniversalClient { return proxy.Client() }, func(w []*writer) { fault(t, server, proxy, w) }, opts...)
			})
		}
	}
}

func TestFaults_SubscriberRecoversFromHalfOpenConnection(t *testing.T) {
	server, _ := startParallelServer(t)
	proxy := server.Proxy()
	s := openShared(t, proxy.Client(), create)
	waitUntil(t, "the subscription", func() bool { return !s.Status().Polling })
	proxy.Mute()
	waitUntil(t, "the fallback to polling", func() bool { return s.Status().Polling })
	proxy.Heal()
	waitUntil(t, "a new subscription", func() bool { return !s.Status().Polling })
}

func TestFaults_DeleteSucceedsAtMaxMemory(t *testing.T) {
	server, rdb := startParallelServer(t)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, multiShardCapacity, 0.01)))
	setMaxMemory(server, "noeviction", 0.1)
	if err := bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(nil, 10, 0.01)); err == nil {
		t.Fatal("Replace passed maxmemory")
	}
	loadFilter(t, rdb)
	expect.OK(t, bloomsync.Delete(ctx, rdb, name))
	waitForShardCleanup(t, server)
}

func TestFaults_ReadsSucceedDuringMISCONF(t *testing.T) {
	server, rdb := startParallelServer(t)
	keys := addAndFlush(t, openShared(t, rdb, create, bloomsync.Mirror()), "key", 100)
	server.BreakSaving()
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), keys)
	assertContainsAfterSync(t, openShared(t, rdb), keys)
	expect.OK(t, checkRemoteContainsAll(openRemote(t, rdb), keys))
	expect.OK(t, expect.ErrorOf(bloomsync.Inspect(ctx, rdb, name)))
}

func TestFaults_ReshardingUnderLoad(t *testing.T) {
	t.Parallel()
	cluster := redistest.StartCluster(t, false)
	rdb := cluster.Client(false)
	runFaultUnderLoad(t, func() redis.UniversalClient { return cluster.Client(false) }, func([]*writer) {
		moving, stop := context.WithCancel(ctx)
		defer stop()
		saved := expect.Named("saved", 1000)
		snapshots := runInBackground(func() (err error) {
			for moving.Err() == nil && err == nil {
				if err = bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(saved, multiShardCapacity/2, 0.01)); err == nil {
					err = getLoadError(rdb)
				}
			}
			return err
		})
		keys := []string{metaKey, metaKey}
		for _, master := range cluster.Masters() {
			keys = append(keys, listShardKeys(master)...)
		}
		for _, key := range keys {
			cluster.MoveSlot(key, 150*time.Millisecond)
		}
		stop()
		expect.OK(t, snapshots())
	}, bloomsync.Mirror())
}
