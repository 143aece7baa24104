package integration

import (
	"context"
	"errors"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/goleak"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// newSourceWithHook calls halfway after half of keys, and returns its error at the end of the scan.
func newSourceWithHook(keys []string, halfway func(context.Context) error) bloomsync.Source[string] {
	return func(ctx context.Context, add func(string)) error {
		return errors.Join(newSource(keys[:len(keys)/2])(ctx, add), halfway(ctx), newSource(keys[len(keys)/2:])(ctx, add))
	}
}

// assertInterrupted also refuses ErrBusy, which would say that another process is doing the work.
func assertInterrupted(t *testing.T, err error) {
	t.Helper()
	if expect.Error(t, err, bloomsync.ErrInterrupted); errors.Is(err, bloomsync.ErrBusy) {
		t.Fatalf("got %v", err)
	}
}

func TestRebuild_DropsDeletedKeysDuringReadsAndWrites(t *testing.T) {
	for mode, opts := range map[string][]bloomsync.OpenOption{"plain": nil, "mirrored": {bloomsync.Mirror()}} {
		t.Run(mode, func(t *testing.T) {
			server, rdb := startParallelServer(t)
			s := openShared(t, rdb, append(opts, bloomsync.CreateIfMissing(2000, 0.01))...)
			kept, deleted := addAndFlush(t, s, "kept", 20_000), addAndFlush(t, s, "deleted", 20_000)
			other := openShared(t, server.Client())
			w := startWriter(t, other, "live", 10)
			reading, stop := context.WithCancel(ctx)
			reader := runInBackground(func() (err error) {
				for reading.Err() == nil && err == nil {
					err = checkContainsAll(other, kept, w.acknowledged())
					if opts != nil && err == nil {
						err = checkRemoteContainsAll(expect.Must(bloomsync.OpenRemote[string](ctx, rdb, name)), kept[:200], w.acknowledged())
					}
					time.Sleep(time.Millisecond)
				}
				return err
			})
			// A row is committed some time after its key is flushed. Waiting for the
			// writer keeps a slow one within any grace period.
			src := func(ctx context.Context, add func(string)) error {
				w.waitForProgress(t)
				return newSourceWithHook(slices.Concat(kept, w.acknowledged()), func(context.Context) error {
					expect.Error(t, other.Rebuild(ctx, newSource(nil)), bloomsync.ErrBusy)
					w.waitForProgress(t)
					return nil
				})(ctx, add)
			}
			expect.OK(t, s.Rebuild(ctx, src, noGrace))
			if stats := s.Stats(); stats.Layers != 1 || stats.Capacity < 40_000 {
				t.Errorf("%+v", stats)
			}
			expect.OK(t, s.Rebuild(ctx, src, noGrace, bloomsync.Resize(100_000, 0.001)))
			stop()
			expect.OK(t, reader())
			assertContainsAfterSync(t, other, kept, w.finish())
			assertAbsentAfterSync(t, other, deleted)
			if stats := loadFilter(t, rdb).Stats(); stats.Layers != 1 || stats.Capacity != 100_000 || stats.TargetRate != 0.001 {
				t.Errorf("%+v", stats)
			}
			waitForShardCleanup(t, server)
		})
	}
}

func TestRebuild_FailureChangesNothing(t *testing.T) {
	server, rdb := startParallelServer(t)
	s := openShared(t, rdb, bloomsync.CreateIfMissing(10_000, 0.01))
	keys := addAndFlush(t, s, "key", 10_000)
	before := s.Stats()
	cancelled, cancel := context.WithCancel(ctx)
	defer cancel()
	expect.Error(t, s.Rebuild(ctx, newSourceWithHook(keys[:10], func(context.Context) error { return errDatabase }), noGrace), errDatabase)
	expect.Error(t, s.Rebuild(cancelled, newSourceWithHook(keys[:10], func(context.Context) error { cancel(); return nil }), noGrace), context.Canceled)
	expect.Error(t, s.Rebuild(ctx, newSource(nil), bloomsync.Resize(0, 2)), bloomsync.ErrInvalid)
	expect.Error(t, s.Rebuild(ctx, newSource(nil), bloomsync.Resize(0, 1e-15)), bloomsync.ErrMismatch)
	expect.Error(t, s.Rebuild(ctx, nil), bloomsync.ErrInvalid)
	if assertContainsAfterSync(t, s, keys); s.Stats() != before || expect.Must(bloomsync.Inspect(ctx, rdb, name)).Rebuilding {
		t.Errorf("before %+v, after %+v", before, s.Stats())
	}
	waitForShardCleanup(t, server)
}

func TestRebuild_FailuresDoNotAccumulateLayers(t *testing.T) {
	_, rdb := startParallelServer(t)
	s := openShared(t, rdb, bloomsync.CreateIfMissing(10_000, 0.01))
	deleted := addAndFlush(t, s, "deleted", 1000)
	var rows []string
	for _, prefix := range expect.Named("live", 10) {
		expect.Error(t, s.Rebuild(ctx, func(context.Context, func(string)) error {
			rows = append(rows, addAndFlush(t, s, prefix, 1)...)
			return errDatabase
		}, noGrace), errDatabase)
	}
	if assertContainsAfterSync(t, s, deleted, rows); s.Stats().Layers > 3 {
		t.Errorf("%+v", s.Stats())
	}
	expect.OK(t, s.Rebuild(ctx, newSource(rows), noGrace))
	assertContainsAfterSync(t, s, rows)
	assertAbsentAfterSync(t, s, deleted)
}

func TestRebuild_IteratorErrorAbortsScan(t *testing.T) {
	_, rdb := startParallelServer(t)
	s, rows := openShared(t, rdb, bloomsync.CreateIfMissing(1000, 1e-6)), expect.Named("row", 100)
	old := addAndFlush(t, s, "old", 10)
	scan := func(end func() error) bloomsync.Source[string] {
		return bloomsync.SourceOf(func(context.Context) iter.Seq2[string, error] {
			return func(yield func(string, error) bool) {
				for _, row := range rows {
					if !yield(row, nil) {
						return
					}
				}
				if err := end(); err != nil && yield("", err) {
					t.Error("the scan has gone on after an error")
				}
			}
		})
	}
	ending, end := context.WithCancel(ctx)
	expect.Error(t, s.Rebuild(ctx, scan(func() error { return errWork }), noGrace), errWork)
	expect.Error(t, s.Rebuild(ending, scan(func() error { end(); return nil }), noGrace), context.Canceled) // it stops without an error, as a cursor can
	expect.Error(t, s.Rebuild(ctx, bloomsync.SourceOf[string](nil)), bloomsync.ErrInvalid)
	assertContainsAfterSync(t, s, old)
	waitUntil(t, "the lease of the last scan to go", func() bool { return s.Rebuild(ctx, scan(func() error { return nil }), noGrace) == nil })
	assertContainsAfterSync(t, s, rows)
	assertAbsentAfterSync(t, s, old)
}

func TestRebuild_PropagatesSourcePanicWithoutLeaks(t *testing.T) {
	server, rdb := startSerialServer(t)
	expect.OK(t, rdb.Ping(ctx).Err())
	before := goleak.IgnoreCurrent()
	panicking := func(context.Context, func(string)) error { panic("broken source") }
	assertPanics := func(call func()) {
		defer func() {
			if p := recover(); p != "broken source" {
				t.Errorf("recovered %v", p)
			}
		}()
		call()
	}
	assertPanics(func() { _, _ = bloomsync.OpenFrom(ctx, rdb, name, panicking, create, noGrace) })
	goleak.VerifyNone(t, before)
	waitUntil(t, "the subscription to end", func() bool { return len(server.Admin.PubSubChannels(ctx, "*").Val()) == 0 })

	s := openFrom(t, rdb, newSource(nil), noGrace)
	assertPanics(func() { _ = s.Rebuild(ctx, panicking, noGrace) })
	expect.OK(t, s.Rebuild(ctx, newSource(nil), noGrace))
}

func TestRebuild_DisconnectedOwnerIsAborted(t *testing.T) {
	server, rdb := startParallelServer(t)
	proxy := server.Proxy()
	owner, other := openShared(t, proxy.Client(), bloomsync.CreateIfMissing(10_000, 0.01)), openShared(t, rdb)
	keys := addAndFlush(t, other, "key", 10_000)
	err := owner.Rebuild(ctx, newSourceWithHook(nil, func(context.Context) error {
		proxy.Cut()
		keys = append(keys, addAndFlush(t, other, "during", 10_000)...)
		waitUntil(t, "the cleanup", func() bool { return !expect.Must(bloomsync.Inspect(ctx, rdb, name)).Rebuilding })
		proxy.Heal()
		return nil
	}), noGrace)
	assertInterrupted(t, err)
	waitForConvergence(t, rdb, keys, owner, other)
	filtertest.AssertFalsePositiveRate(t, loadFilter(t, rdb), 0.01)
}

func TestRebuild_LateRenewalDoesNotReacquireLease(t *testing.T) {
	server, _ := startParallelServer(t)
	slow := server.Client()
	s := openShared(t, slow, create)
	var renewing atomic.Bool
	inFlight, released, landed := make(chan struct{}), make(chan struct{}), make(chan struct{})
	isLease := isScript("bloomsync:{f}:lease:rebuild", 1, 0)
	var renewal []any
	isRenewal := func(cmd redis.Cmder) bool {
		if !isLease(cmd) || !renewing.CompareAndSwap(true, false) {
			return false
		}
		renewal = cmd.Args()
		return true
	}
	redistest.Intercept(t, slow, isRenewal, func(func() error) error {
		close(inFlight)
		<-released
		defer close(landed)
		return server.Admin.Do(ctx, renewal...).Err() // it was on its way, so no context can stop it
	})
	release := sync.OnceFunc(func() { close(released) })
	defer release()
	expect.OK(t, s.Rebuild(ctx, newSourceWithHook(nil, func(context.Context) error {
		renewing.Store(true)
		<-inFlight
		return nil
	}), noGrace))
	release()
	<-landed
	expect.OK(t, s.Rebuild(ctx, newSource(nil), noGrace))
}

func TestRebuild_ConcurrentSaveReturnsErrBusy(t *testing.T) {
	server, rdb := startParallelServer(t)
	s := openShared(t, rdb, create)
	f := filtertest.NewFilter(expect.Named("saved", 100), multiShardCapacity, 0.01)
	saver := server.Client()
	commit := pauseAt(t, saver, isCommit)
	begunBefore := runInBackground(func() error { return bloomsync.Save(ctx, saver, name, f) })
	commit.await(t)
	expect.OK(t, s.Rebuild(ctx, newSourceWithHook(nil, func(context.Context) error {
		commit.release()
		expect.Error(t, begunBefore(), bloomsync.ErrBusy)
		expect.Error(t, bloomsync.Save(ctx, rdb, name, f), bloomsync.ErrBusy)
		return nil
	}), noGrace))
}

func TestRebuild_KeepsSaveThatSpansIt(t *testing.T) {
	server, rdb := startParallelServer(t)
	s, saved, saver := openShared(t, rdb, create), expect.Named("saved", 1000), server.Client()
	merge := pauseAt(t, saver, isShardMerge.Nth(5))
	save := runInBackground(func() error {
		return bloomsync.Save(ctx, saver, name, filtertest.NewFilter(saved, multiShardCapacity, 0.01))
	})
	merge.await(t)
	expect.OK(t, s.Rebuild(ctx, newSource(nil), noGrace))
	merge.release()
	expect.OK(t, save())
	assertContainsAfterSync(t, s, saved)
}

func TestRebuild_IsInterruptedByReplace(t *testing.T) {
	_, rdb := startParallelServer(t)
	s, replaced := openShared(t, rdb, create), expect.Named("replaced", 100)
	assertInterrupted(t, s.Rebuild(ctx, newSourceWithHook(nil, func(context.Context) error {
		return bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(replaced, 100, 0.01))
	}), noGrace))
	assertContainsAfterSync(t, s, replaced)
}

func TestRebuild_KeepsQueuedAddsOfRetiredLayer(t *testing.T) {
	server, rdb := startParallelServer(t)
	proxy := server.Proxy()
	s, paused := openShared(t, rdb, create), openShared(t, proxy.Client())
	again := addAndFlush(t, paused, "deleted and added again", 100)
	proxy.Cut()
	expect.OK(t, paused.AddBatch(ctx, again[:50]))
	expect.OK(t, paused.AddIfNewBatch(ctx, again[50:], make([]bool, 50)))
	expect.OK(t, s.Rebuild(ctx, newSource(nil), noGrace))
	proxy.Heal()
	expect.OK(t, paused.Flush(ctx))
	assertContainsAfterSync(t, s, again)
	assertContainsAfterSync(t, paused, again)
}

func TestRebuild_KeepsMirroredWriteInFlightAtStart(t *testing.T) {
	server, rdb := startParallelServer(t)
	s, writing := openShared(t, rdb, create, bloomsync.Mirror()), server.Client()
	remote := openRemote(t, writing)
	appending := pauseAt(t, writing, isAppend.Nth(1))
	var won bool
	add := runInBackground(func() (err error) {
		won, err = remote.AddIfNew(ctx, "key")
		return err
	})
	appending.await(t)
	expect.OK(t, s.Rebuild(ctx, newSourceWithHook(nil, func(context.Context) error {
		appending.release()
		return add()
	}), noGrace))
	if expect.OK(t, checkRemoteContainsAll(remote, []string{"key"})); !won {
		t.Error("the only caller lost")
	}
}

func TestRebuild_KeepsKeysRestoredDuringScan(t *testing.T) {
	server, rdb := startParallelServer(t)
	proxy := server.Proxy()
	disconnected := openShared(t, proxy.Client(), create)
	undo := prepareRollback(server, metaKey, logKey)
	keys := addAndFlush(t, disconnected, "acknowledged by a deposed master", 10)
	proxy.Cut()
	undo()
	s := openShared(t, rdb)
	expect.OK(t, s.Rebuild(ctx, newSourceWithHook(nil, func(context.Context) error {
		proxy.Heal()
		waitForConvergence(t, rdb, keys, disconnected, s)
		return nil
	}), noGrace))
	assertContainsAfterSync(t, s, keys)
}

func TestRebuild_RepairsShardsLostAtCommit(t *testing.T) {
	server, rdb := startParallelServer(t)
	losing := server.Client()
	s, other, rows := openShared(t, losing, bloomsync.CreateIfMissing(1000, 0.01)), openShared(t, rdb), expect.Named("row", 3000)
	expect.OK(t, s.Rebuild(ctx, newSourceWithHook(rows, func(context.Context) error {
		redistest.Before(t, losing, isCommit.Nth(1), func() {
			for _, shard := range listShardKeys(server) {
				server.Do("del", shard)
			}
		})
		return nil
	}), noGrace))
	waitForConvergence(t, rdb, rows, s, other)
}

func TestRebuild_ConcurrentAddsUseNewRate(t *testing.T) {
	_, rdb := startParallelServer(t)
	n := expect.Scaled(20_000)
	s := openShared(t, rdb, bloomsync.CreateIfMissing(uint64(n), 0.05))
	expect.OK(t, s.Rebuild(ctx, newSourceWithHook(expect.Named("row", n), func(context.Context) error {
		addAndFlush(t, s, "live", 3*n)
		return nil
	}), noGrace, bloomsync.Resize(0, 0.001)))
	if stats := s.Stats(); stats.FalsePositiveRate > 0.001 {
		t.Errorf("%+v", stats)
	}
}

func TestRebuild_AddsBetweenScanAndCommitKeepRate(t *testing.T) {
	t.Parallel()
	const capacity = 2000
	isStateRead := func(cmd redis.Cmder) bool { return isScript(metaKey, 4, 0)(cmd) && !isAppend(cmd) }
	for description, step := range map[string]redistest.Match{"before capacity is reserved": isStateRead, "during the upload": isShardMerge} {
		for _, kind := range []string{"rebuild", "first fill"} {
			t.Run(kind+", "+description, func(t *testing.T) {
				server, rdb := startParallelServer(t)
				client, rows, small := server.Client(), expect.Named("row", capacity), bloomsync.CreateIfMissing(capacity, 0.01)
				var scanned atomic.Bool
				source := func(ctx context.Context, add func(string)) error {
					defer scanned.Store(true)
					return newSource(rows)(ctx, add)
				}
				held := pauseAt(t, client, func(cmd redis.Cmder) bool { return scanned.Load() && step(cmd) })
				ended := runInBackground(func() error {
					if kind == "rebuild" {
						return openShared(t, client, small).Rebuild(ctx, source, noGrace)
					}
					s, err := bloomsync.OpenFrom(ctx, client, name, source, small, noGrace)
					closeOnCleanup(t, s, err)
					return err
				})
				held.await(t)
				live := addAndFlush(t, openShared(t, rdb), "live", 2*capacity)
				held.release()
				expect.OK(t, ended())
				filtertest.AssertContainsAll(t, loadFilter(t, rdb), rows, live)
				filtertest.AssertFalsePositiveRate(t, loadFilter(t, rdb), 0.01)
			})
		}
	}
}

func TestAutoRebuild_FollowsGrowthAndRequestedSize(t *testing.T) {
	for description, when := range map[string]bloomsync.RebuildPolicy{"layers": {Layers: 1}, "rate": {Rate: 0.005}} {
		t.Run(description, func(t *testing.T) {
			server, rdb := startParallelServer(t)
			db := newTable(100)
			writer := openFrom(t, rdb, db.scan, bloomsync.CreateIfMissing(1000, 0.01), noGrace)
			for range 3 {
				openFrom(t, server.Client(), db.scan, bloomsync.CreateIfMissing(50_000, 0.001), bloomsync.AutoRebuild(when), noGrace)
			}
			expect.OK(t, bloomsync.NewGuard(writer, loadUpperCase).InsertBatch(ctx, expect.Named("new", 5000), func(context.Context) error {
				db.commit(expect.Named("new", 5000)...)
				return nil
			}))
			waitUntil(t, "a rebuild", func() bool { return writer.Stats().Capacity == 50_000 && writer.Stats().Layers == 1 })
			assertContainsAfterSync(t, writer, db.all())
			if stats := writer.Stats(); stats.TargetRate != 0.001 || db.scans.Load() != 2 {
				t.Errorf("%d scans, %+v", db.scans.Load(), stats)
			}
		})
	}
}

func TestAutoRebuild_ByAgeRunsOncePerInterval(t *testing.T) {
	server, rdb := startParallelServer(t)
	const age = 1500 * time.Millisecond
	db, began := newTable(3000), time.Now()
	options := []bloomsync.OpenOption{
		bloomsync.CreateIfMissing(1000, 0.01, bloomsync.Fixed()), noGrace, // its rate is too high after each rebuild too
		bloomsync.AutoRebuild(bloomsync.RebuildPolicy{Age: age, Rate: 0.02}),
	}
	for range 3 {
		openFrom(t, server.Client(), db.scan, options...)
	}
	waitUntil(t, "two rebuilds", func() bool { return db.scans.Load() >= 3 })
	if scans := db.scans.Load(); time.Since(began) < time.Duration(scans-1)*age {
		t.Errorf("%d scans in %v", scans, time.Since(began))
	}
	expect.Error(t, expect.ErrorOf(bloomsync.Open[string](ctx, rdb, name, options...)), bloomsync.ErrInvalid)
	expect.Error(t, expect.ErrorOf(bloomsync.OpenFrom(ctx, rdb, name, db.scan, bloomsync.AutoRebuild(bloomsync.RebuildPolicy{Rate: 5}))), bloomsync.ErrInvalid)
}

func TestAutoRebuild_BacksOffAfterIneffectiveRebuild(t *testing.T) {
	_, rdb := startParallelServer(t)
	db := newTable(100)
	s := openFrom(t, rdb, db.scan, bloomsync.CreateIfMissing(1000, 0.01, bloomsync.MaxBytes(3000)), noGrace, bloomsync.AutoRebuild(bloomsync.RebuildPolicy{Layers: 1}))
	db.commit(expect.Named("more", 1500)...)
	for range 100 {
		addAndFlush(t, s, "more", 1500) // as upserts do
		time.Sleep(10 * time.Millisecond)
	}
	if waitUntil(t, "a rebuild", func() bool { return db.scans.Load() > 1 }); db.scans.Load() > 2 {
		t.Errorf("%d scans", db.scans.Load())
	}
}
