package integration

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func TestGrace_CoversRowCommittedAfterItsKey(t *testing.T) {
	_, rdb := startParallelServer(t)
	s := openShared(t, rdb, create)
	key, committed := addAndFlush(t, s, "key", 1), time.Now().Add(2*time.Second)
	expect.OK(t, s.Rebuild(ctx, func(_ context.Context, add func(string)) error {
		if time.Now().After(committed) {
			add(key[0])
		}
		return nil
	}))
	expect.OK(t, checkContainsAll(s, key))
}

func TestGrace_RebuildKeepsRecentKeysByDefault(t *testing.T) {
	server, rdb := startParallelServer(t)
	writer := openShared(t, rdb, create, bloomsync.Mirror())
	uncommitted := append(addAndFlush(t, writer, "in a slow transaction", 50_000), "remote")
	expect.OK(t, openRemote(t, rdb).Add(ctx, "remote"))
	for _, key := range expect.Named("single", 600) { // more than a page of entries
		uncommitted = append(uncommitted, addAndFlush(t, writer, key, 1)...)
	}
	waitForCheckpoint(t, rdb)
	expect.OK(t, writer.Close(ctx))

	cron := openShared(t, server.Client())
	for range 2 {
		expect.OK(t, cron.Rebuild(newTimeoutContext(t, 30*time.Second), newSource(nil)))
		expect.OK(t, checkContainsAll(cron, uncommitted))
	}
	for _, opts := range [][]bloomsync.RebuildOption{{noGrace}, nil} { // the second must not bring them back
		expect.OK(t, cron.Rebuild(newTimeoutContext(t, 30*time.Second), newSource(nil), opts...))
		assertAbsentAfterSync(t, cron, uncommitted)
	}
}

func TestGrace_RecentKeysExpireAfterOneHourOrReplace(t *testing.T) {
	server, rdb := startParallelServer(t)
	s := openShared(t, rdb, create)
	replaced := addAndFlush(t, s, "replaced", 1000)
	expect.OK(t, bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(nil, multiShardCapacity, 0.01)))
	old := addAndFlush(t, s, "old", 1000)
	// A writer whose clock is ahead makes all later stamps so.
	ahead := server.Client()
	redistest.Before(t, ahead, func(cmd redis.Cmder) bool {
		if isAppend(cmd) {
			cmd.Args()[9] = time.Now().Add(61 * time.Minute).UnixMicro()
		}
		return isAppend(cmd)
	}, func() {})
	recent := addAndFlush(t, openShared(t, ahead), "recent", 1000)
	expect.OK(t, s.Rebuild(newTimeoutContext(t, 30*time.Second), newSource(nil)))
	assertContainsAfterSync(t, s, recent)
	assertAbsentAfterSync(t, s, slices.Concat(replaced, old))
}

func TestGrace_RebuildWaitsIfRecentKeysAreIncomplete(t *testing.T) {
	t.Parallel()
	for description, lose := range map[string]func(*testing.T, *redistest.Server, *shared){
		"too many": func(t *testing.T, _ *redistest.Server, s *shared) { addAndFlush(t, s, "bulk", 1_200_000) },
		"evicted":  func(_ *testing.T, server *redistest.Server, _ *shared) { server.Do("del", server.Keys(recentKeys)[0]) },
	} {
		t.Run(description, func(t *testing.T) {
			server, rdb := startParallelServer(t)
			s := openShared(t, rdb, create)
			uncommitted := addAndFlush(t, s, "uncommitted", 10)
			lose(t, server, s)
			expect.Error(t, s.Rebuild(newTimeoutContext(t, 8*time.Second), newSource(nil)), context.DeadlineExceeded)
			assertContainsAfterSync(t, s, uncommitted)
		})
	}
}

func TestGrace_LongestConfiguredPeriodApplies(t *testing.T) {
	server, rdb := startParallelServer(t)
	const stated = 6 * time.Second
	db, writer := newTable(10), openShared(t, rdb, create, bloomsync.Mirror(), bloomsync.Grace(time.Second))
	remote := openRemote(t, rdb, bloomsync.Grace(stated))
	expect.OK(t, remote.Add(ctx, "slow"))
	deleted := addAndFlush(t, writer, "deleted", 1000)
	openShared(t, rdb, noGrace)
	if grace, recent := inspectFilter(rdb).Grace, server.Keys(recentKeys); grace != stated || len(recent) > 0 {
		t.Errorf("the stored period is %v, and Redis has %q", grace, recent)
	}
	cron, began := openShared(t, server.Client()), time.Now()
	expect.OK(t, cron.Rebuild(ctx, func(ctx context.Context, add func(string)) error {
		if time.Since(began) >= stated {
			db.commit("slow")
		}
		return db.scan(ctx, add)
	}))
	expect.OK(t, checkContainsAll(cron, []string{"slow"}))
	assertAbsentAfterSync(t, cron, deleted)

	openShared(t, rdb, bloomsync.Grace(time.Hour))
	expect.OK(t, cron.Rebuild(newTimeoutContext(t, time.Minute), db.scan, noGrace))
	expect.Error(t, cron.Rebuild(ctx, db.scan, bloomsync.Grace(-1)), bloomsync.ErrInvalid)
	expect.Error(t, expect.ErrorOf(bloomsync.Open[string](ctx, rdb, name, bloomsync.Grace(25*time.Hour))), bloomsync.ErrInvalid)
}

func TestGrace_OtherWritersKeepDefaultPeriod(t *testing.T) {
	server, rdb := startParallelServer(t)
	expect.OK(t, openShared(t, rdb, create, noGrace).Close(ctx))
	writer := openShared(t, rdb)
	uncommitted := addAndFlush(t, writer, "uncommitted", 10)
	server.Do("flushall")
	if waitForConvergence(t, rdb, uncommitted, writer); inspectFilter(rdb).Grace != 5*time.Second {
		t.Errorf("scans wait for %v", inspectFilter(rdb).Grace)
	}
	expect.Error(t, writer.Rebuild(newTimeoutContext(t, 7*time.Second), newSource(nil)), context.DeadlineExceeded)
}
