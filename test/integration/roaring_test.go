package integration

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/bitmap"
	"github.com/bloomsync/bloomsync/group"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// roaringPrelude makes an older server's scripts see Redis 8.12, and fail where that would convert a string.
const roaringPrelude = `
local real, replicated = redis, true
local redis = setmetatable({
  REDIS_VERSION_NUM = 0x080c00,
  set_repl = function(mode) replicated = mode == real.REPL_ALL real.set_repl(mode) end,
  call = function(command, ...)
    assert(not replicated or command ~= 'SETBIT' and command ~= 'BITOP', 'the string would become a Roaring bitmap')
    return real.call(command, ...)
  end,
}, {__index = real})
`

// enableRoaring sets bitmap-default-roaring, or emulates it for rdb on a server that lacks it.
func enableRoaring(t *testing.T, server *redistest.Server, rdb *redis.Client) {
	if server.Admin.ConfigSet(ctx, "bitmap-default-roaring", "yes").Err() == nil {
		return
	}
	server.Do("script", "flush")
	redistest.Before(t, rdb, func(cmd redis.Cmder) bool {
		switch args := cmd.Args(); cmd.Name() {
		case "setbit", "bitop", "bitfield":
			t.Errorf("%s would make a Roaring bitmap", cmd.Name())
		case "eval":
			args[1] = roaringPrelude + args[1].(string)
			return true
		}
		return false
	}, func() {})
}

func TestRoaringDefault_EveryPackageKeepsStrings(t *testing.T) {
	server, rdb := startParallelServer(t)
	follower := server.StartReplica()
	first, second := expect.Named("first", 1000), expect.Named("second", 1000)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(first, 100_000, 0.01), bloomsync.Mirror(), bloomsync.TTL(time.Hour)))
	enableRoaring(t, server, rdb)

	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(second, 100_000, 0.01)))
	s, remote := openShared(t, rdb), openRemote(t, rdb)
	sparse, dense := addAndFlush(t, s, "sparse", 3), addAndFlush(t, s, "dense", 5000)
	if !expect.Must(remote.AddIfNew(ctx, "claimed")) || expect.Must(remote.AddIfNew(ctx, "claimed")) {
		t.Error("AddIfNew should win exactly once")
	}
	expect.OK(t, checkRemoteContainsAll(remote, first, second, sparse, dense))
	expect.Must(bloomsync.Verify(ctx, rdb, name))
	if ttl := rdb.TTL(ctx, listShardKeys(server)[0]).Val(); ttl <= 0 {
		t.Errorf("a shard's TTL is %v", ttl)
	}

	g := expect.Must(group.New[string](rdb, "seen", 100, 1e-6))
	expect.OK(t, errors.Join(g.Add(ctx, "ann", "a"), g.Add(ctx, "ann", "b")))
	if !expect.Must(g.Test(ctx, "ann", "a")) || expect.Must(g.Test(ctx, "ann", "c")) {
		t.Error("the group gives a wrong answer")
	}

	const size = 20_000_000 // more than two chunks of or_into
	writer := expect.Must(bitmap.Open(ctx, rdb, "active", size))
	expect.OK(t, errors.Join(writer.Set(ctx, 8), writer.Set(ctx, 9), writer.Set(ctx, 9), writer.Set(ctx, 15), writer.Clear(ctx, 8)))
	merged := expect.Must(bitmap.New(size))
	expect.OK(t, errors.Join(merged.Set(0), merged.Set(size/2), merged.Set(size-1), bitmap.Save(ctx, rdb, "active", merged)))
	if ids := slices.Collect(expect.Must(bitmap.Load(ctx, rdb, "active", size)).All()); !slices.Equal(ids, []uint64{0, 9, 15, size / 2, size - 1}) {
		t.Errorf("the bitmap has IDs %v", ids)
	}

	for _, key := range append(listShardKeys(server), "bloomsync:seen/ann", "active") {
		redistest.WaitUntil(t, recoveryTimeout, func() error {
			if expect.Must(rdb.Get(ctx, key).Result()) != follower.Admin.Get(ctx, key).Val() {
				return fmt.Errorf("the Redis replica has another value of %s", key)
			}
			return nil
		})
	}
}
