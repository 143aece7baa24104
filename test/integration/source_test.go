package integration

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// table is a system of record.
type table struct {
	mu     sync.Mutex
	rows   []string
	scans  atomic.Int32
	during atomic.Pointer[func(context.Context) error] // runs in each scan, which has then seen all that it will
}

func (db *table) commit(keys ...string) {
	db.mu.Lock()
	defer db.mu.Unlock()
	db.rows = append(db.rows, keys...)
}

func (db *table) all() []string {
	db.mu.Lock()
	defer db.mu.Unlock()
	return slices.Clone(db.rows)
}

func (db *table) setScanHook(do func(context.Context) error) { db.during.Store(&do) }

func (db *table) scan(ctx context.Context, add func(string)) error {
	rows := db.all()
	db.scans.Add(1)
	if do := db.during.Load(); do != nil {
		if err := (*do)(ctx); err != nil {
			return err
		}
	}
	return newSource(rows)(ctx, add)
}

// insert writes new rows by the documented steps.
func (db *table) insert(t *testing.T, s *shared, prefix string, n int) {
	t.Helper()
	db.commit(addAndFlush(t, s, prefix, n)...)
}

func newTable(rows int) *table { return &table{rows: expect.Named("row", rows)} }

func TestOpenFrom_OneOfManyProcessesScans(t *testing.T) {
	server, _ := startParallelServer(t)
	rows := expect.Named("row", 50_000)
	var (
		scans atomic.Int32
		group errgroup.Group
	)
	src := newSourceWithHook(rows, func(context.Context) error {
		time.Sleep(300 * time.Millisecond)
		if scans.Add(1) == 1 {
			return errDatabase
		}
		return nil
	})
	var failures atomic.Int32
	for range 20 {
		rdb := server.Client()
		group.Go(func() error {
			s, err := bloomsync.OpenFrom(ctx, rdb, name, src, bloomsync.CreateIfMissing(50_000, 0.01), noGrace)
			if errors.Is(err, errDatabase) {
				failures.Add(1)
				return nil
			} else if err != nil {
				return err
			}
			return errors.Join(checkContainsAll(s, rows), s.Close(ctx))
		})
	}
	expect.OK(t, group.Wait())
	if stats := loadFilter(t, server.Admin).Stats(); scans.Load() != 2 || failures.Load() != 1 || stats.Layers != 1 {
		t.Errorf("%d scans, %d failures, %+v", scans.Load(), failures.Load(), stats)
	}
}

func TestOpenFrom_IncompleteFilterFailsOpen(t *testing.T) {
	server, rdb := startParallelServer(t)
	rows := expect.Named("row", 30_000) // thrice the capacity
	var during []string
	var other *shared
	s := openFrom(t, rdb, newSourceWithHook(rows, func(context.Context) error {
		other = openShared(t, server.Client())
		remote := openRemote(t, rdb)
		expect.Error(t, checkContainsAll(other, rows), bloomsync.ErrIncomplete)
		expect.Error(t, expect.ErrorOf(other.TestFresh(ctx, "absent")), bloomsync.ErrIncomplete)
		expect.Error(t, expect.ErrorOf(other.AddIfNew(ctx, rows[0])), bloomsync.ErrIncomplete)
		expect.Error(t, expect.ErrorOf(remote.AddIfNew(ctx, rows[0])), bloomsync.ErrIncomplete)
		expect.Error(t, checkRemoteContainsAll(remote, rows), bloomsync.ErrIncomplete)
		expect.Error(t, getLoadError(rdb), bloomsync.ErrIncomplete)
		during = append(addAndFlush(t, other, "during", 8000), "remote")
		return remote.Add(ctx, "remote")
	}), bloomsync.CreateIfMissing(10_000, 0.01), bloomsync.Mirror(), noGrace)
	expect.OK(t, checkContainsAll(s, rows, during))
	assertContainsAfterSync(t, other, rows, during)
	expect.OK(t, checkRemoteContainsAll(openRemote(t, rdb), rows, during))
	filtertest.AssertFalsePositiveRate(t, loadFilter(t, rdb), 0.01)
}

func TestOpenFrom_TakesOverFromCrashedProcess(t *testing.T) {
	server, rdb := startParallelServer(t)
	rows, proxy, died := expect.Named("row", 1000), server.Proxy(), make(chan struct{})
	dying, cancel := context.WithCancel(ctx)
	first := runInBackground(func() error {
		return expect.ErrorOf(bloomsync.OpenFrom(dying, proxy.Client(), name, newSourceWithHook(rows, func(ctx context.Context) error {
			proxy.Cut()
			close(died)
			<-ctx.Done()
			return nil
		}), create, noGrace))
	})
	<-died
	expect.OK(t, checkContainsAll(openFrom(t, rdb, newSource(rows)), rows))
	cancel()
	expect.Error(t, first(), context.Canceled)
}

func TestOpenFrom_RescansUnrepairableFilter(t *testing.T) {
	server, rdb := startParallelServer(t)
	rows := expect.Named("row", 1000)
	expect.OK(t, openFrom(t, rdb, newSource(rows), create, noGrace).Close(ctx))
	server.Do("del", listShardKeys(server)[0])
	expect.Error(t, expect.ErrorOf(bloomsync.Open[string](ctx, rdb, name, create)), bloomsync.ErrCorrupt)
	expect.OK(t, checkContainsAll(openFrom(t, rdb, newSource(rows), noGrace), rows))
	waitForShardCleanup(t, server)
}

func TestOpenFrom_OfflineScansAfterReconnect(t *testing.T) {
	server, rdb := startParallelServer(t)
	rows, proxy := expect.Named("row", 1000), server.Proxy()
	proxy.Cut()
	s := openFrom(t, proxy.Client(), newSource(rows), create, bloomsync.AllowOffline())
	expect.Error(t, checkContainsAll(s, rows), bloomsync.ErrStale)
	proxy.Heal()
	waitForConvergence(t, rdb, rows, s)
}

func TestOpenFrom_CompleteFilterIsNotRescanned(t *testing.T) {
	server, rdb := startParallelServer(t)
	db := newTable(1000)
	for range 3 {
		s := openFrom(t, server.Client(), db.scan, create, noGrace)
		db.insert(t, s, "row", 10)
		server.Do("client", "kill", "type", "pubsub")
		server.Do("script", "flush")
		server.Dump()
		assertContainsAfterSync(t, s, db.all())
		expect.OK(t, s.Close(ctx))
	}
	if last := inspectFilter(rdb).LastScan; db.scans.Load() != 1 || last.Keys != 1000 || last.Failures != 0 || time.Since(last.Ended).Abs() > time.Minute {
		t.Errorf("%d scans, the last %+v", db.scans.Load(), last)
	}
}

func TestOpenFrom_UnscannedFilterIsScannedOnce(t *testing.T) {
	_, rdb := startParallelServer(t)
	db, plain := newTable(1000), openShared(t, rdb, create)
	added := addAndFlush(t, plain, "added", 100)
	for range 2 {
		expect.OK(t, checkContainsAll(openFrom(t, rdb, db.scan, noGrace), db.all(), added))
	}
	if db.scans.Load() != 1 {
		t.Errorf("%d scans", db.scans.Load())
	}
	expect.OK(t, bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(nil, 1000, 0.01, bloomsync.Window(time.Hour))))
	expect.Error(t, expect.ErrorOf(bloomsync.OpenFrom(ctx, rdb, name, db.scan)), bloomsync.ErrInvalid)
}

func TestOpenFrom_FirstScanWaitsForUncommittedRows(t *testing.T) {
	server, rdb := startParallelServer(t)
	db := newTable(100)
	writer := openFrom(t, rdb, db.scan, create, noGrace)
	keys := addAndFlush(t, writer, "between Flush and commit", 10)
	expect.OK(t, writer.Close(ctx))
	server.Restart()
	time.AfterFunc(2*time.Second, func() { db.commit(keys...) })
	expect.OK(t, checkContainsAll(openFrom(t, rdb, db.scan, create), keys))
}

func TestSource_RestartFromOldDumpFailsOpenUntilScan(t *testing.T) {
	server, rdb := startParallelServer(t)
	db := newTable(10_000)
	s := openFrom(t, rdb, db.scan, bloomsync.CreateIfMissing(20_000, 0.01), bloomsync.Mirror(), noGrace)
	dump := server.Dump()
	db.insert(t, s, "lost", 5000)
	expect.OK(t, s.Close(ctx))
	server.RestartFrom(dump)

	expect.Error(t, getLoadError(rdb), bloomsync.ErrIncomplete)
	expect.Error(t, checkRemoteContainsAll(openRemote(t, rdb), db.all()), bloomsync.ErrIncomplete)
	reader := openShared(t, rdb, bloomsync.ReadOnly())
	if expect.Error(t, checkContainsAll(reader, db.all()), bloomsync.ErrIncomplete); !inspectFilter(rdb).Incomplete {
		t.Error("Inspect takes the filter for complete")
	}
	var group errgroup.Group
	for range 5 {
		group.Go(func() error {
			s, err := bloomsync.OpenFrom(ctx, server.Client(), name, db.scan)
			if err != nil {
				return err
			}
			return errors.Join(checkContainsAll(s, db.all()), s.Close(ctx))
		})
	}
	expect.OK(t, group.Wait())
	assertContainsAfterSync(t, reader, db.all())
	if stats := reader.Stats(); db.scans.Load() != 2 || stats.Layers != 1 || stats.FalsePositiveRate > 0.01 {
		t.Errorf("%d scans, %+v", db.scans.Load(), stats)
	}
}

func TestSource_RescansAfterFailover(t *testing.T) {
	t.Parallel()
	for topology, start := range map[string]func(*testing.T) (client func() redis.UniversalClient, roles func() (master, replica *redistest.Server)){
		"Sentinel": func(t *testing.T) (func() redis.UniversalClient, func() (_, _ *redistest.Server)) {
			s := redistest.StartSentinel(t)
			return func() redis.UniversalClient { return s.Client() }, func() (_, _ *redistest.Server) { return s.Nodes[0], s.Nodes[1] }
		},
		"Cluster": func(t *testing.T) (func() redis.UniversalClient, func() (_, _ *redistest.Server)) {
			c := redistest.StartCluster(t, true)
			return func() redis.UniversalClient { return c.Client(false) }, func() (_, _ *redistest.Server) {
				return c.Owner(metaKey), c.ReplicaOf(c.Owner(metaKey))
			}
		},
	} {
		t.Run(topology, func(t *testing.T) {
			t.Parallel()
			client, roles := start(t)
			db, serviceClient := newTable(1000), client()
			var disconnected atomic.Bool
			redistest.Intercept(t, serviceClient, redistest.Any, func(send func() error) error {
				if disconnected.Load() {
					return errors.New("cut off")
				}
				return send()
			})
			service := openFrom(t, serviceClient, db.scan, bloomsync.CreateIfMissing(10_000, 0.01), noGrace)
			master, replica := roles()
			redistest.StopReplication(master, replica)
			disconnected.Store(true)
			writer := openShared(t, client())
			db.insert(t, writer, "held by nobody", 100)
			expect.OK(t, writer.Close(ctx))
			master.Kill()
			redistest.WaitUntil(t, time.Minute, func() error {
				if !replica.IsMaster() {
					return errors.New("no failover yet")
				}
				return nil
			})
			disconnected.Store(false)
			redistest.WaitUntil(t, 2*recoveryTimeout, func() error { return checkContainsAll(service, db.all()) })
		})
	}
}

func TestSource_StaleReplicaDoesNotCompleteFirstScan(t *testing.T) {
	server, rdb := startParallelServer(t)
	db, proxy := newTable(1000), server.Proxy()
	create := bloomsync.CreateIfMissing(2000, 0.01)
	first := openFrom(t, rdb, db.scan, create, noGrace)
	old := openShared(t, proxy.Client())
	proxy.Cut()
	db.insert(t, first, "since", 100)
	expect.OK(t, first.Close(ctx))
	server.Restart()
	db.setScanHook(func(context.Context) error {
		proxy.Heal()
		waitUntil(t, "the old copy to be written back", func() bool { return old.Status().Repairs > 0 && old.Sync(ctx) == nil })
		expect.Error(t, checkContainsAll(old, db.all()), bloomsync.ErrIncomplete)
		expect.Error(t, getLoadError(rdb), bloomsync.ErrIncomplete)
		return nil
	})
	expect.OK(t, checkContainsAll(openFrom(t, rdb, db.scan, create, noGrace), db.all()))
	assertContainsAfterSync(t, old, db.all())
	filtertest.AssertFalsePositiveRate(t, loadFilter(t, rdb), 0.01)
}

func TestSource_RestoredStaleReplicaWaitsForScan(t *testing.T) {
	server, rdb := startParallelServer(t)
	db, proxy := newTable(1000), server.Proxy()
	first := openFrom(t, rdb, db.scan, create, noGrace)
	old := openShared(t, proxy.Client())
	proxy.Cut()
	db.insert(t, first, "since", 100)
	expect.OK(t, first.Close(ctx))
	server.Do("flushall") // which INFO does not show
	proxy.Heal()
	expect.OK(t, old.Sync(ctx))
	expect.Error(t, checkContainsAll(old, db.all()), bloomsync.ErrIncomplete)
	expect.OK(t, old.Rebuild(ctx, db.scan)) // a handle with no source of its own can be given one
	expect.OK(t, checkContainsAll(old, db.all()))
}

func TestSource_RescansAfterUnrepairableCorruption(t *testing.T) {
	server, rdb := startParallelServer(t)
	db, proxy := newTable(1000), server.Proxy()
	service := openFrom(t, proxy.Client(), db.scan, create, noGrace)
	proxy.Cut()
	writer := openShared(t, rdb, noGrace)
	db.insert(t, writer, "only in the log", 100)
	expect.OK(t, writer.Close(ctx))
	server.Do("del", logKey)
	proxy.Heal()
	waitForConvergence(t, rdb, db.all(), service)
	waitForShardCleanup(t, server)
}

func TestSource_RescansAfterReplace(t *testing.T) {
	_, rdb := startParallelServer(t)
	db := newTable(1000)
	s, snapshot := openFrom(t, rdb, db.scan, create, noGrace), filtertest.NewFilter(db.all(), 2000, 0.01)
	db.insert(t, s, "since the snapshot", 100)
	expect.OK(t, errors.Join(bloomsync.Replace(ctx, rdb, name, snapshot), s.Sync(ctx)))
	if err := checkContainsAll(s, db.all()); err != nil {
		expect.Error(t, err, bloomsync.ErrIncomplete)
	}
	waitForConvergence(t, rdb, db.all(), s)
}

func TestSource_DataLossInterruptsRebuild(t *testing.T) {
	server, rdb := startParallelServer(t)
	db := newTable(1000)
	s := openFrom(t, rdb, db.scan, create, noGrace)
	assertInterrupted(t, s.Rebuild(newTimeoutContext(t, recoveryTimeout), func(ctx context.Context, _ func(string)) error {
		server.RestartFrom(server.Dump()) // with the rebuild's lease
		<-ctx.Done()
		return nil
	}))
	waitForConvergence(t, rdb, db.all(), s)
}

func TestSource_WithoutINFOReportsBlindAndDetectsRollback(t *testing.T) {
	server, _ := startParallelServer(t)
	server.Do(slices.DeleteFunc(readDocumentedACL("app")[0], func(word any) bool {
		return slices.Contains([]any{"+info", "+pexpire", "+pttl", "+wait", "+readonly", "+asking"}, word) // version 1 asked for none of these
	})...)
	db, rdb := newTable(1000), redistest.NewClient(t, &redis.Options{Addr: server.Addr, Username: "app", Password: "password"})
	s := openFrom(t, rdb, db.scan, create)
	if status := s.Status(); status.Blind == nil || !strings.Contains(status.Blind.Error(), "INFO") || status.Errors > 0 {
		t.Errorf("%+v", status)
	}
	undo := prepareRollback(server, metaKey, logKey)
	expect.OK(t, bloomsync.NewGuard(s, loadUpperCase).Insert(ctx, "seen", func(context.Context) error { db.commit("seen"); return nil }))
	db.commit("unseen")
	undo()
	waitForConvergence(t, rdb, db.all(), s)
	expect.OK(t, s.Rebuild(ctx, db.scan, noGrace))

	if blind := openFrom(t, server.Admin, db.scan).Status().Blind; blind != nil {
		t.Errorf("with INFO: %v", blind)
	}
}

func TestSource_FailedScanIsRecordedAndRetriedWithBackoff(t *testing.T) {
	server, rdb := startParallelServer(t)
	db := newTable(1000)
	replicas := []*shared{openFrom(t, rdb, db.scan, create, noGrace), openFrom(t, server.Client(), db.scan, noGrace)}
	var (
		mu    sync.Mutex
		tries []time.Time
	)
	db.setScanHook(func(context.Context) error {
		mu.Lock()
		defer mu.Unlock()
		switch tries = append(tries, time.Now()); len(tries) {
		case 1:
			return errDatabase
		case 2:
			panic("the password is secret")
		}
		return nil
	})
	server.Restart()
	waitUntil(t, "two failures", func() bool { return replicas[0].Status().LastScan.Failures == 2 })
	if meta := expect.Must(rdb.HGetAll(ctx, metaKey).Result()); strings.Contains(meta["state"], "secret") {
		t.Errorf("Redis has the source's error: %s", meta["state"])
	}
	waitForConvergence(t, rdb, db.all(), replicas...)
	mu.Lock()
	defer mu.Unlock()
	if last := replicas[1].Status().LastScan; len(tries) != 3 || tries[1].Sub(tries[0]) < time.Second || tries[2].Sub(tries[1]) < 2*time.Second || last.Failures != 0 {
		t.Errorf("scans at %v, the last %+v", tries, last)
	}
}
