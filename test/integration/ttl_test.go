package integration

import (
	"errors"
	"testing"
	"time"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// assertUniformTTL checks every key but leases and scratch keys, which live for seconds.
func assertUniformTTL(t *testing.T, server *redistest.Server, ttl time.Duration) {
	t.Helper()
	keys := append(listShardKeys(server), logKey, "bloomsync:{f}:layers")
	remainingMillis := expect.Must(server.Admin.Eval(ctx, "for i = 1, #KEYS do ARGV[i] = redis.call('PTTL', KEYS[i]) end return ARGV", append(keys, metaKey)).Int64Slice())
	expected := remainingMillis[len(keys)]
	if left := time.Duration(expected) * time.Millisecond; ttl == 0 && expected != -1 || ttl != 0 && (left > ttl || left < ttl-time.Minute) {
		t.Fatalf("%v is left, expected %v", left, ttl)
	}
	for i, key := range keys {
		// A merge restores a shard's TTL, and before Redis 7.2 the clock runs on during a script.
		if remainingMillis[i] < expected || remainingMillis[i] > expected+1000 || (remainingMillis[i] < 0) != (expected < 0) {
			t.Fatalf("%s has %d ms left, and the meta hash %d", key, remainingMillis[i], expected)
		}
	}
}

func TestTTL_AppliesToEveryRedisKey(t *testing.T) {
	server, rdb := startParallelServer(t)
	f := filtertest.NewFilter(expect.Named("key", 100), 1000, 0.01)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, f, bloomsync.TTL(time.Hour)))
	assertUniformTTL(t, server, time.Hour)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(expect.Named("more", 3000), 1000, 0.01)))
	assertUniformTTL(t, server, time.Hour)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, f, bloomsync.TTL(3*time.Hour)))
	assertUniformTTL(t, server, 3*time.Hour)

	s := openShared(t, rdb)
	keys := addAndFlush(t, s, "grow", 50_000)
	waitForCheckpoint(t, rdb)
	server.Do("del", listShardKeys(server)[0])
	expect.Error(t, getLoadError(rdb), bloomsync.ErrCorrupt)
	waitForConvergence(t, rdb, keys)
	assertUniformTTL(t, server, 3*time.Hour)
	server.Do("flushall")
	waitForConvergence(t, rdb, keys)
	assertUniformTTL(t, server, 3*time.Hour)

	for _, ttl := range []time.Duration{2 * time.Hour, 0, 5 * time.Hour} {
		expect.OK(t, bloomsync.Expire(ctx, rdb, name, ttl))
		assertUniformTTL(t, server, ttl)
	}
	if left := expect.Must(bloomsync.Inspect(ctx, rdb, name)).TTL; left < 4*time.Hour {
		t.Errorf("Inspect returned a TTL of %v", left)
	}
	expect.OK(t, bloomsync.Replace(ctx, rdb, name, f))
	assertUniformTTL(t, server, 0)
}

func TestTTL_AppliesToRecentKeys(t *testing.T) {
	server, rdb := startParallelServer(t)
	addAndFlush(t, openShared(t, rdb, create, bloomsync.TTL(time.Minute)), "key", 1)
	for _, c := range []struct{ ttl, expected time.Duration }{{0, time.Hour}, {2 * time.Minute, 2 * time.Minute}} {
		expect.OK(t, bloomsync.Expire(ctx, rdb, name, c.ttl))
		if left := rdb.TTL(ctx, server.Keys(recentKeys)[0]).Val(); left > c.expected || left < c.expected-50*time.Second {
			t.Errorf("with a TTL of %v they live for %v", c.ttl, left)
		}
	}
}

func TestTTL_ConcurrentExpiresLeaveOneDeadline(t *testing.T) {
	server, rdb := startParallelServer(t)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, 1000, 0.01), bloomsync.TTL(2*time.Minute)))
	slow := server.Client()
	redistest.Before(t, slow, isCommit.Nth(1), func() { expect.OK(t, bloomsync.Expire(ctx, rdb, name, time.Hour)) })
	expect.OK(t, bloomsync.Expire(ctx, slow, name, 0))
	assertUniformTTL(t, server, 0)
}

func TestTTL_LateWriteDoesNotRecreateExpiredFilter(t *testing.T) {
	server, rdb := startSerialServer(t)
	proxy := server.Proxy()
	s := openShared(t, proxy.Client(), create, bloomsync.TTL(3*time.Second), bloomsync.Mirror())
	remote := openRemote(t, rdb)
	old := addAndFlush(t, s, "old", 100)
	proxy.Cut()
	expect.OK(t, s.Add(ctx, "late"))
	waitUntil(t, "expiry", func() bool { return len(server.Keys("*")) == 0 })
	proxy.Heal()
	expect.Error(t, s.Flush(ctx), bloomsync.ErrNotFound)
	expect.Error(t, remote.Add(ctx, "late"), bloomsync.ErrNotFound)
	expect.Error(t, expect.ErrorOf(remote.Test(ctx, "late")), bloomsync.ErrNotFound)
	waitUntil(t, "what late writes have left, such as a lease, to go", func() bool { return len(server.Keys("*")) == 0 })
	openShared(t, rdb, create)
	assertAbsentAfterSync(t, s, old)
}

// The other half, a day out of touch, needs a fake clock: see internal/protocol.
func TestTTL_DisconnectedReplicaDoesNotRestoreExpiredFilter(t *testing.T) {
	server, rdb := startParallelServer(t)
	proxy := server.Proxy()
	s := openShared(t, proxy.Client(), create)
	addAndFlush(t, s, "key", 100)
	proxy.Cut()
	expect.OK(t, bloomsync.Expire(ctx, rdb, name, 50*time.Millisecond))
	waitUntil(t, "the deadline", func() bool { return errors.Is(getLoadError(rdb), bloomsync.ErrNotFound) })
	proxy.Heal()
	expect.Error(t, s.Sync(ctx), bloomsync.ErrNotFound)
	expect.OK(t, s.Close(ctx))
	expect.Error(t, getLoadError(rdb), bloomsync.ErrNotFound)
}

// Redis has no filter before the pause and none after it.
func TestTTL_DelayedRestoreDoesNotRecreateExpiredFilter(t *testing.T) {
	server, rdb := startParallelServer(t)
	client := server.Client()
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(expect.Named("key", 100), 1000, 0.01)))
	listing := pauseAt(t, client, isScript("bloomsync:{f}:layers", 1, 0))
	s := openShared(t, client)
	server.Do("flushall")
	synced := runInBackground(func() error { return s.Sync(ctx) })
	listing.await(t)

	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, 1000, 0.01)))
	expect.OK(t, bloomsync.Expire(ctx, rdb, name, 50*time.Millisecond))
	waitUntil(t, "the deadline", func() bool { return errors.Is(getLoadError(rdb), bloomsync.ErrNotFound) })
	listing.release()
	expect.Error(t, synced(), bloomsync.ErrNotFound)
	expect.Error(t, getLoadError(rdb), bloomsync.ErrNotFound)
}

func TestTTL_RestoreUsesLatestDeadline(t *testing.T) {
	server, rdb := startParallelServer(t)
	s := openShared(t, rdb, create, bloomsync.TTL(time.Hour))
	keys := addAndFlush(t, s, "key", 100)
	expect.OK(t, bloomsync.Expire(ctx, rdb, name, 0))
	expect.OK(t, s.Sync(ctx))
	server.Do("flushall")
	if waitForConvergence(t, rdb, keys, s); inspectFilter(rdb).TTL != 0 {
		t.Errorf("it expires in %v", inspectFilter(rdb).TTL)
	}
}
