package integration

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func TestCheckpoint_BoundsLogAndTrimsItWhenIdle(t *testing.T) {
	server, rdb := startParallelServer(t)
	s := openShared(t, rdb, create)
	keys := expect.Named("key", 100_000)
	for range expect.Scaled(40) { // 32 MB of digests
		expect.OK(t, s.AddBatch(ctx, keys))
		if size := server.KeyMemory(logKey); size > 21<<20 {
			t.Fatalf("the log takes %d bytes", size)
		}
		if size := server.KeyMemory(recentKeys); size > 11<<20 {
			t.Fatalf("the recent keys take %d bytes", size)
		}
	}
	expect.OK(t, s.Flush(ctx))
	waitUntil(t, "the log to be trimmed", func() bool {
		return float64(server.KeyMemory("*")-server.KeyMemory(recentKeys)) <= 1.15*float64(s.Stats().Bytes)
	})
	for _, key := range server.Keys(recentKeys) {
		if left := rdb.TTL(ctx, key).Val(); left < 58*time.Minute || left > time.Hour {
			t.Errorf("%s lives for %v", key, left)
		}
	}

	trickle := addAndFlush(t, s, "trickle", 1)
	waitForCheckpoint(t, rdb)
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), keys, trickle)
}

func TestCheckpoint_SurvivesWriterCrash(t *testing.T) {
	server, rdb := startParallelServer(t)
	proxy := server.Proxy()
	crashingClient := proxy.Client()
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, multiShardCapacity, 0.01)))
	merge := pauseAt(t, crashingClient, isShardMerge.Nth(9))
	keys := addAndFlush(t, openShared(t, crashingClient), "key", 50_000)
	merge.await(t)
	proxy.Cut() // permanently, with the lease held and some shards written
	merge.release()
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), keys)
	survivor := openShared(t, rdb)
	waitForCheckpoint(t, rdb)
	waitForConvergence(t, rdb, keys, survivor)
}

func TestCheckpoint_DoesNotStarveLoad(t *testing.T) {
	server, rdb := startParallelServer(t)
	s := openShared(t, rdb, create)
	keys := addAndFlush(t, s, "key", 10_000)
	var one sync.Mutex
	slow := func(match redistest.Match) *redis.Client {
		loader, rounds := server.Client(), 0
		redistest.Before(t, loader, match, func() {
			one.Lock()
			defer one.Unlock()
			if rounds++; rounds > 5 {
				t.Error("the load starts over and over")
				return
			}
			forceCheckpoint(t, s)
			forceCheckpoint(t, s)
		})
		return loader
	}
	// However often the log is trimmed before it is read.
	filtertest.AssertContainsAll(t, loadFilter(t, slow(redistest.Named("xrange"))), keys)
	keys = append(keys, addAndFlush(t, s, "more", 1000)...)
	startsOnShards := func(cmd redis.Cmder) bool {
		text := fmt.Sprint(cmd.Args()) // a shard that is read in parts has its header read with each
		return isShardRead(cmd) && strings.Contains(text, ":0 0 ")
	}
	joined, err := bloomsync.Open[string](newTimeoutContext(t, 2*time.Minute), slow(startsOnShards), name, bloomsync.ReadOnly())
	closeOnCleanup(t, joined, err)
	expect.OK(t, checkContainsAll(joined, keys))
}

func TestCheckpoint_OfLostLogTailTrimsNothing(t *testing.T) {
	server, rdb := startParallelServer(t)
	proxy := server.Proxy()
	stalled := proxy.Client()
	commit := pauseAt(t, stalled, isCommit)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, multiShardCapacity, 0.01)))
	undo := prepareRollback(server, metaKey, logKey)
	first := openShared(t, stalled)
	lost := addAndFlush(t, first, "lost", 10_000)
	commit.await(t)
	proxy.Cut()
	undo()

	// The new tail is given earlier stamps, as by a master whose clock is behind.
	second := openShared(t, rdb)
	kept := addAndFlush(t, second, "kept", 100)
	expect.OK(t, second.Close(ctx))
	entries := expect.Must(rdb.XRange(ctx, logKey, "-", "+").Result())
	created, last := entries[0], entries[len(entries)-1]
	early, _, _ := strings.Cut(created.ID, "-")
	last.ID = fmt.Sprintf("%d-1", expect.Must(strconv.Atoi(early))+1)
	server.Do("del", logKey)
	for _, e := range []redis.XMessage{created, last} {
		expect.Must(rdb.XAdd(ctx, &redis.XAddArgs{Stream: logKey, ID: e.ID, Values: e.Values}).Result())
	}
	server.Do("hset", metaKey, "head", last.ID)
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), kept)

	proxy.Heal()
	commit.release()
	waitForConvergence(t, rdb, slices.Concat(lost, kept), first)
}
