package integration

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
)

func assertStoredHash(t *testing.T, rdb *redis.Client, expectedHash, expectedFormat string) {
	t.Helper()
	if hash, format := inspectFilter(rdb).Hash, rdb.HGet(ctx, metaKey, "format").Val(); hash != expectedHash || format != expectedFormat {
		t.Fatalf("hash=%s, format=%s; expected %s and %s", hash, format, expectedHash, expectedFormat)
	}
}

func TestXXH3_EveryReaderFollowsStoredHash(t *testing.T) {
	t.Parallel()
	for hash, rate := range map[string]float64{"xxh3-64": 1e-6, "xxh3-128": 1e-9} {
		t.Run(hash, func(t *testing.T) {
			server, rdb := startParallelServer(t)
			saved := expect.Named("saved", 500)
			expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(saved, 1000, rate, bloomsync.XXH3()), bloomsync.Mirror()))
			expect.Error(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(saved, 1000, rate)), bloomsync.ErrMismatch)
			s, remote := openShared(t, rdb, bloomsync.CreateIfMissing(1000, rate)), openRemote(t, rdb)
			remoteKeys := expect.Named("remote", 500)
			expect.OK(t, remote.AddBatch(ctx, remoteKeys))
			all := slices.Concat(saved, remoteKeys, addAndFlush(t, s, "shared", 3000))
			waitForConvergence(t, rdb, all, s)
			expect.OK(t, checkRemoteContainsAll(remote, all))

			server.Do("flushall")
			waitForConvergence(t, rdb, all, s)
			assertStoredHash(t, rdb, hash, "2")

			expect.OK(t, s.Rebuild(ctx, newSource(saved), noGrace))
			assertContainsAfterSync(t, s, saved)
			assertAbsentAfterSync(t, s, remoteKeys)
			assertStoredHash(t, rdb, hash, "2")
			waitForShardCleanup(t, server)
		})
	}
}

func TestReplace_ChangesHashUnderLiveHandles(t *testing.T) {
	server, rdb := startParallelServer(t)
	s, remote := openShared(t, rdb, create), openRemote(t, rdb)
	assertStoredHash(t, rdb, "metro64", "1")
	for _, c := range []struct {
		hash, format string
		opts         []bloomsync.FilterOption
	}{{"xxh3-64", "2", []bloomsync.FilterOption{bloomsync.XXH3()}}, {"metro64", "1", nil}} {
		keys := expect.Named(c.hash, 100)
		expect.OK(t, bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(keys, 1000, 0.01, c.opts...)))
		added := addAndFlush(t, s, "added "+c.hash, 100)
		assertContainsAfterSync(t, s, keys, added)
		expect.OK(t, checkRemoteContainsAll(remote, keys, added))
		assertStoredHash(t, rdb, c.hash, c.format)
		waitForShardCleanup(t, server)
	}
}

func TestRebuild_RehashNeverSaysNoToARow(t *testing.T) {
	t.Parallel()
	for _, hasSource := range []bool{false, true} {
		t.Run(fmt.Sprint("hasSource=", hasSource), func(t *testing.T) {
			server, rdb := startParallelServer(t)
			db := newTable(2000)
			rebuilder := openShared(t, rdb, bloomsync.CreateIfMissing(10_000, 1e-6), noGrace)
			expect.OK(t, rebuilder.AddBatch(ctx, db.all()))
			if hasSource {
				rebuilder = openFrom(t, rdb, db.scan, noGrace)
			}
			other, deleted := openShared(t, server.Client(), noGrace), addAndFlush(t, rebuilder, "deleted", 100)

			// A source that fails must leave the filter as it was.
			db.setScanHook(func(context.Context) error { return errDatabase })
			expect.Error(t, rebuilder.Rebuild(ctx, db.scan, bloomsync.Rehash(bloomsync.XXH3())), errDatabase)
			assertContainsAfterSync(t, other, db.all(), deleted)
			assertStoredHash(t, rdb, "metro64", "2")

			db.setScanHook(func(ctx context.Context) error {
				db.insert(t, other, fmt.Sprint("during scan ", db.scans.Load()), 100)
				rows := db.all()
				found := make([]bool, len(rows))
				_ = other.TestFreshBatch(ctx, rows, found) // between the scans it fails open
				return checkAllFound(rows, found, nil)
			})
			expect.OK(t, rebuilder.Rebuild(ctx, db.scan, bloomsync.Rehash(bloomsync.XXH3())))
			assertContainsAfterSync(t, other, db.all())
			assertAbsentAfterSync(t, other, deleted)
			assertStoredHash(t, rdb, "xxh3-64", "2")
			waitForShardCleanup(t, server)
		})
	}
}

func TestRebuild_RehashMustKeepLowerCaseSeed(t *testing.T) {
	_, rdb := startParallelServer(t)
	lowerCase, source := bloomsync.Seed(bloomsync.LowerCaseSeed), newSource([]string{"Key"})
	s := openShared(t, rdb, bloomsync.CreateIfMissing(1000, 0.01, lowerCase), noGrace)
	expect.Error(t, s.Rebuild(ctx, source, bloomsync.Rehash(bloomsync.XXH3())), bloomsync.ErrMismatch)
	expect.OK(t, s.Rebuild(ctx, source, bloomsync.Rehash(bloomsync.XXH3(), lowerCase)))
	assertContainsAfterSync(t, s, []string{"KEY"})
}

func TestOpen_UnknownFeatureIsErrVersion(t *testing.T) {
	_, rdb := startParallelServer(t)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, 1000, 0.01, bloomsync.XXH3())))
	state := strings.Replace(rdb.HGet(ctx, metaKey, "state").Val(), "{", `{"features":["future"],`, 1)
	expect.OK(t, rdb.HSet(ctx, metaKey, "state", state).Err())
	expect.Error(t, expect.ErrorOf(bloomsync.Open[string](ctx, rdb, name)), bloomsync.ErrVersion)
}
