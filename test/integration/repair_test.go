package integration

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// corruptions corrupt a filter of several shards. A live replica can repair each of them.
var corruptions = map[string]func(server *redistest.Server, shard string){
	"missing shard": func(s *redistest.Server, shard string) { s.Do("del", shard) },
	"short shard":   func(s *redistest.Server, shard string) { s.Do("set", shard, s.Do("getrange", shard, 0, 9999).Val()) },
	"long shard":    func(s *redistest.Server, shard string) { s.Do("append", shard, "x") },
	"zeroed shard": func(s *redistest.Server, shard string) {
		s.Do("set", shard, make([]byte, expect.Must(s.Do("strlen", shard).Int())))
	},
	"zeroed bits":           func(s *redistest.Server, shard string) { s.Do("setrange", shard, 64, make([]byte, 50_000)) },
	"misplaced shard":       func(s *redistest.Server, shard string) { s.Do("copy", listShardKeys(s)[1], shard, "replace") },
	"wrong-type shard":      func(s *redistest.Server, shard string) { s.Do("del", shard); s.Do("rpush", shard, "x") },
	"missing log":           func(s *redistest.Server, _ string) { s.Do("del", logKey) },
	"emptied log":           func(s *redistest.Server, _ string) { s.Do("xtrim", logKey, "maxlen", 0) },
	"wrong-type log":        func(s *redistest.Server, _ string) { s.Do("set", logKey, "x") },
	"missing meta":          func(s *redistest.Server, _ string) { s.Do("del", metaKey) },
	"wrong-type meta":       func(s *redistest.Server, _ string) { s.Do("set", metaKey, "x") },
	"meta short of a field": func(s *redistest.Server, _ string) { s.Do("hdel", metaKey, "head") },
	"unreadable state":      func(s *redistest.Server, _ string) { s.Do("hset", metaKey, "state", "{") },
}

func TestCorruption_IsErrorUntilReplaceOrDelete(t *testing.T) {
	server, rdb := startParallelServer(t)
	keys := expect.Named("key", 20_000)
	f := filtertest.NewFilter(keys, multiShardCapacity, 0.01)
	for description, corrupt := range corruptions {
		t.Log(description)
		expect.OK(t, bloomsync.Replace(ctx, rdb, name, f))
		filtertest.AssertContainsAll(t, loadFilter(t, rdb), keys)
		waitForShardCleanup(t, server)
		corrupt(server, listShardKeys(server)[0])
		expect.Error(t, getLoadError(rdb), bloomsync.ErrCorrupt)
		info, err := bloomsync.Verify(ctx, rdb, name)
		if expect.Error(t, err, bloomsync.ErrCorrupt); len(info.Damage) != 1 {
			t.Errorf("Verify finds %q", info.Damage)
		}
		// Saving other keys must not make the corruption look repaired.
		_ = bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, multiShardCapacity, 0.01))
		expect.Error(t, getLoadError(rdb), bloomsync.ErrCorrupt)
	}
	expect.OK(t, bloomsync.Delete(ctx, rdb, name))
	if left := server.Keys("*"); len(left) != 1 {
		t.Errorf("Delete left %q", left)
	}
}

func TestCorruption_ModifiedSeedIsDetected(t *testing.T) {
	server, rdb := startParallelServer(t)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, 100, 0.01, bloomsync.Seed(1234))))
	state := expect.Must(server.Do("hget", metaKey, "state").Text())
	server.Do("hset", metaKey, "state", strings.Replace(state, `"seed":"1234"`, `"seed":"1235"`, 1))
	expect.Error(t, getLoadError(rdb), bloomsync.ErrCorrupt)
}

func TestRepair_EveryKindOfCorruption(t *testing.T) {
	t.Parallel()
	for description, corrupt := range corruptions {
		t.Run(description, func(t *testing.T) {
			server, rdb := startParallelServer(t)
			saved := expect.Named("saved", 20_000)
			expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(saved, multiShardCapacity, 0.01)))
			a, b := openShared(t, rdb), openShared(t, server.Client())
			keys := slices.Concat(saved, addAndFlush(t, a, "logged", 1000))
			corrupt(server, listShardKeys(server)[0])
			if description == "zeroed bits" {
				expect.Error(t, getLoadError(rdb), bloomsync.ErrCorrupt) // only a reader of all bits can notice
			}
			waitForConvergence(t, rdb, keys, a, b)
			assertContainsAfterSync(t, b, addAndFlush(t, a, "after", 100))
			waitForShardCleanup(t, server)
		})
	}
}

func TestRepair_TruncatedLog(t *testing.T) {
	server, rdb := startParallelServer(t)
	writing := server.Client()
	s := openShared(t, writing, create)
	checkpoint := pauseAt(t, writing, isCommit) // until then the shards do not count as holding the keys
	keys := slices.Concat(addAndFlush(t, s, "first", 10), addAndFlush(t, s, "second", 10))
	server.Do("xtrim", logKey, "maxlen", 1)
	expect.Error(t, getLoadError(rdb), bloomsync.ErrCorrupt)
	checkpoint.release()
	waitForConvergence(t, rdb, keys, s)
}

func TestRepair_LaggingReplicaRepairsOnlyIfNoKeyIsLost(t *testing.T) {
	t.Parallel()
	for description, c := range map[string]struct {
		corrupt            string
		logged, repairable bool // some keys are in the log alone; no key is lost
	}{
		"a shard":                   {"missing shard", false, false},
		"a log with unsaved keys":   {"missing log", true, false},
		"a log that has been saved": {"missing log", false, true},
		"the meta hash":             {"missing meta", true, true},
	} {
		t.Run(description, func(t *testing.T) {
			server, rdb := startParallelServer(t)
			proxy := server.Proxy()
			behind := openShared(t, proxy.Client(), create)
			proxy.Cut()
			gone := openShared(t, rdb)
			keys := addAndFlush(t, gone, "key", 10_000)
			if waitUntil(t, "the log to be trimmed", func() bool { return server.KeyMemory(logKey) < 50_000 }); c.logged {
				keys = append(keys, addAndFlush(t, gone, "logged", 10)...)
			}
			expect.OK(t, gone.Close(ctx))
			corruptions[c.corrupt](server, listShardKeys(server)[0])
			if proxy.Heal(); c.repairable {
				waitForConvergence(t, rdb, keys, behind)
				return
			}
			waitUntil(t, "the loss to be noticed", func() bool { return errors.Is(behind.Status().Doubt, bloomsync.ErrCorrupt) })
			expect.Error(t, checkContainsAll(behind, keys), bloomsync.ErrCorrupt)
			expect.Error(t, getLoadError(rdb), bloomsync.ErrCorrupt)
		})
	}
}

func TestRepair_RolledBackShardDespiteLaterCheckpoint(t *testing.T) {
	server, rdb := startParallelServer(t)
	s := openShared(t, rdb, create)
	undo := prepareRollback(server, listShardKeys(server)...)
	keys := addAndFlush(t, s, "key", 10_000)
	forceCheckpoint(t, s)
	undo()
	forceCheckpoint(t, s) // one shard has new bits; the others would only be stamped
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), keys)
	if s.Status().Repairs == 0 {
		t.Error("the loss was not noticed")
	}
}

func TestRepair_DisconnectedReplicaDoesNotRestoreReplacedKeys(t *testing.T) {
	t.Parallel()
	for description, change := range map[string]func(redis.UniversalClient, *bloomsync.Filter[string]) error{
		"Replace": func(rdb redis.UniversalClient, f *bloomsync.Filter[string]) error {
			return errors.Join(bloomsync.Replace(ctx, rdb, name, f), bloomsync.Replace(ctx, rdb, name, f))
		},
		"Delete and re-creation": func(rdb redis.UniversalClient, f *bloomsync.Filter[string]) error {
			return errors.Join(bloomsync.Delete(ctx, rdb, name), bloomsync.Save(ctx, rdb, name, f))
		},
	} {
		t.Run(description, func(t *testing.T) {
			server, rdb := startParallelServer(t)
			proxy := server.Proxy()
			s := openShared(t, proxy.Client(), create)
			old, next, queued := addAndFlush(t, s, "old", 1000), expect.Named("next", 1000), expect.Named("queued", 10)
			proxy.Cut()
			expect.OK(t, s.AddBatch(ctx, queued))
			expect.OK(t, change(rdb, filtertest.NewFilter(next, multiShardCapacity, 0.01)))
			proxy.Heal()
			waitForConvergence(t, rdb, slices.Concat(next, queued), s)
			assertAbsentAfterSync(t, s, old)
			waitForCheckpoint(t, rdb)
			filtertest.AssertContainsNone(t, loadFilter(t, rdb), old)
		})
	}
}

func TestRepair_MergesWithFilterRecreatedAfterFlushAll(t *testing.T) {
	t.Parallel()
	for description, c := range map[string]struct {
		capacity uint64
		layers   int
	}{"of the same size": {10_000, 2}, "of another size": {500, 4}} {
		t.Run(description, func(t *testing.T) {
			server, rdb := startParallelServer(t)
			proxy := server.Proxy()
			a, b := openShared(t, proxy.Client(), bloomsync.CreateIfMissing(10_000, 0.01)), openShared(t, proxy.Client())
			keys := slices.Concat(addAndFlush(t, a, "a", 15_000), addAndFlush(t, b, "b", 100))
			proxy.Cut()
			server.Do("flushall")
			newcomer := openShared(t, rdb, bloomsync.CreateIfMissing(c.capacity, 0.01))
			keys = append(keys, addAndFlush(t, newcomer, "newcomer", 20)...)
			proxy.Heal()
			waitForConvergence(t, rdb, keys, a, b, newcomer)
			f := loadFilter(t, rdb)
			if filtertest.AssertFalsePositiveRate(t, f, 0.01); f.Stats().Layers > c.layers {
				t.Errorf("%+v", f.Stats())
			}
			waitForShardCleanup(t, server)
		})
	}
}

func TestRepair_FilterRecreatedWithOtherSeedFailsOpen(t *testing.T) {
	server, rdb := startParallelServer(t)
	proxy := server.Proxy()
	s := openShared(t, proxy.Client(), create)
	keys := addAndFlush(t, s, "key", 100)
	proxy.Cut()
	server.Do("flushall")
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, 100, 0.01, bloomsync.Seed(1))))
	proxy.Heal()
	expect.Error(t, s.Sync(ctx), bloomsync.ErrMismatch)
	expect.Error(t, checkContainsAll(s, keys), bloomsync.ErrMismatch)
}

func TestRepair_MergeWithRefilledFilterAtMostDoublesRate(t *testing.T) {
	server, rdb := startParallelServer(t)
	proxy, sized := server.Proxy(), bloomsync.CreateIfMissing(100_000, 0.01)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(expect.Named("old", 100_000), 100_000, 0.01)))
	old := openShared(t, proxy.Client())
	proxy.Cut()
	server.Do("flushall")
	newcomer := openShared(t, rdb, sized)
	keys := slices.Concat(addAndFlush(t, newcomer, "new", 99_000), expect.Named("old", 100_000))
	proxy.Heal()
	waitForConvergence(t, rdb, keys, old, newcomer)
	filtertest.AssertFalsePositiveRate(t, loadFilter(t, rdb), 0.02)
}

func TestRepair_ShardLostDuringRestore(t *testing.T) {
	server, rdb := startParallelServer(t)
	restoring := server.Client()
	s := openShared(t, restoring, create)
	keys := addAndFlush(t, s, "key", 10_000)
	waitForCheckpoint(t, rdb)
	redistest.Before(t, restoring, isCommit.Nth(1), func() { server.Do("del", listShardKeys(server)[0]) })
	server.Do("flushall")
	waitForConvergence(t, rdb, keys, s)
}

func TestRepair_FilterLostWhileLoadingRebuild(t *testing.T) {
	server, rdb := startParallelServer(t)
	rows, reader := expect.Named("row", 1000), server.Client()
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(rows, multiShardCapacity, 0.01)))
	var opened atomic.Bool
	reading := pauseAt(t, reader, func(cmd redis.Cmder) bool { return opened.Load() && isShardRead(cmd) })
	s, rebuilder := openShared(t, reader), openShared(t, rdb)
	opened.Store(true)
	expect.OK(t, rebuilder.Rebuild(ctx, newSource(rows), noGrace))
	expect.OK(t, rebuilder.Close(ctx))
	reading.await(t)
	server.Do("flushall")
	reading.release()
	waitForConvergence(t, rdb, rows, s)
}

func TestRepair_RollbackFollowedByEviction(t *testing.T) {
	t.Parallel()
	for description, opts := range map[string][]bloomsync.OpenOption{"plain": {create}, "mirrored": {create, bloomsync.Mirror()}} {
		t.Run(description, func(t *testing.T) {
			server, rdb := startParallelServer(t)
			proxy := server.Proxy()
			s := openShared(t, proxy.Client(), opts...)
			keys, restoreOn := addAndFlush(t, s, "before", 100), backUpKeys(server)
			keys = append(keys, addAndFlush(t, s, "after", 100)...)
			proxy.Cut()
			restoreOn(server)
			server.Do("del", logKey, listShardKeys(server)[0])
			proxy.Heal()
			waitForConvergence(t, rdb, keys, s)
		})
	}
}

// A new replica needs no shard of a layer whose keys are all in the log, so it would say "no" for as long as the holder is stuck.
func TestRepair_LargeLayerAfterRollbackToCorruptState(t *testing.T) {
	server, rdb := startSerialServer(t) // it transfers about 70 MB within recoveryTimeout, which parallel tests could delay
	const capacity = 55_000_000         // enough to be reloaded into the same memory
	creator := openShared(t, rdb, bloomsync.CreateIfMissing(capacity, 0.01))
	logged := addAndFlush(t, creator, "logged", 100)
	expect.OK(t, creator.Close(ctx))
	corrupted := redistest.Start(t)
	backUpKeys(server)(corrupted)
	corrupted.Do("del", listShardKeys(corrupted)[0])

	saved := expect.Named("saved", 10_000)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(saved, capacity, 0.01)))
	proxy := server.Proxy()
	holder := openShared(t, proxy.Client())
	proxy.MoveTo(corrupted)
	waitForConvergence(t, corrupted.Admin, slices.Concat(logged, saved), holder, openShared(t, corrupted.Client(), bloomsync.ReadOnly()))
}

// The other replica cannot tell which keys only the restorer had.
func TestRepair_UnrecoverableShardIsErrorUntilReplace(t *testing.T) {
	server, rdb := startParallelServer(t)
	restorerProxy, otherProxy := server.Proxy(), server.Proxy()
	restorer, other := openShared(t, restorerProxy.Client(), bloomsync.CreateIfMissing(1000, 0.01)), openShared(t, otherProxy.Client())
	assertContainsAfterSync(t, other, addAndFlush(t, restorer, "shared", 100))
	otherProxy.Cut()
	late := addAndFlush(t, restorer, "late", 100)
	server.Do("flushall")
	waitForConvergence(t, rdb, late, restorer)
	restorerProxy.Cut()
	server.Do("del", listShardKeys(server)[0])
	otherProxy.Heal()

	waitUntil(t, "ErrCorrupt", func() bool { return errors.Is(other.Status().Doubt, bloomsync.ErrCorrupt) })
	if found, err := other.Test(late[0]); !found {
		t.Errorf("the lookup does not fail open: %v", err)
	}
	expect.OK(t, bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(late, 1000, 0.01)))
	waitForConvergence(t, rdb, late, other)
}

func TestRepair_MirroredFilterLosesLogAndShard(t *testing.T) {
	t.Parallel()
	for _, behind := range []bool{true, false} {
		t.Run(fmt.Sprint("the replica is behind: ", behind), func(t *testing.T) {
			server, rdb := startParallelServer(t)
			proxy := server.Proxy()
			s, keys := openShared(t, proxy.Client(), create, bloomsync.Mirror()), expect.Named("key", 1000)
			if behind {
				proxy.Cut()
			}
			remote := openRemote(t, rdb)
			if expect.OK(t, remote.AddBatch(ctx, keys)); !behind {
				assertContainsAfterSync(t, s, keys)
			}
			server.Do("del", logKey, listShardKeys(server)[0])
			if proxy.Heal(); !behind {
				waitForConvergence(t, rdb, keys, s)
				return
			}
			waitUntil(t, "the loss to be noticed", func() bool { return errors.Is(s.Status().Doubt, bloomsync.ErrCorrupt) })
			expect.Error(t, checkRemoteContainsAll(remote, keys), bloomsync.ErrCorrupt)
			expect.Error(t, remote.AddBatch(newTimeoutContext(t, time.Minute), keys), bloomsync.ErrCorrupt)
			expect.OK(t, s.Add(ctx, "key"))
			expect.Error(t, s.Flush(newTimeoutContext(t, time.Second)), bloomsync.ErrCorrupt)
		})
	}
}

func TestReadOnly_ReportsLostShardAndKeepsAnswering(t *testing.T) {
	server, rdb := startParallelServer(t)
	keys := expect.Named("key", 1000)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(keys, multiShardCapacity, 0.01)))
	var logged lockedBuffer
	s := openShared(t, rdb, bloomsync.ReadOnly(), bloomsync.Logger(slog.New(slog.NewTextHandler(&logged, nil))))
	server.Do("del", listShardKeys(server)[0])
	waitUntil(t, "the loss to be logged", func() bool { return logged.has("new processes cannot open it") })
	if status := s.Status(); !errors.Is(status.LastError, bloomsync.ErrCorrupt) || status.Errors == 0 {
		t.Errorf("%+v, expected LastError to be ErrCorrupt", status)
	}
	assertContainsAfterSync(t, s, keys)
}
