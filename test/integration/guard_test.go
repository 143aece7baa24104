package integration

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func loadUpperCase(_ context.Context, key string) (string, error) { return strings.ToUpper(key), nil }

func listPinKeys(server *redistest.Server) []string {
	return slices.DeleteFunc(server.Keys("*"), func(key string) bool { return !strings.Contains(key, ":pins:") })
}

func TestGuardGet_RejectsOnlyAbsentKeys(t *testing.T) {
	server, rdb := startSerialServer(t)
	proxy := server.Proxy()
	writer, guard := openShared(t, rdb, create), bloomsync.NewGuard(openShared(t, proxy.Client()), loadUpperCase)
	for _, key := range expect.Named("key", 300) {
		expect.Error(t, expect.ErrorOf(guard.Get(newTimeoutContext(t, time.Minute), key)), bloomsync.ErrAbsent)
		expect.OK(t, errors.Join(writer.Add(ctx, key), writer.Flush(ctx)))
		if got := expect.Must(guard.Get(ctx, key)); got != strings.ToUpper(key) {
			t.Fatalf("got %q", got)
		}
	}
	for i, outage := range []func(){proxy.Mute, proxy.Cut} {
		outage()
		expect.Must(guard.Get(ctx, addAndFlush(t, writer, strings.Repeat("unheard", i+1), 1)[0]))
	}
	if stats := guard.Stats(); stats != (bloomsync.GuardStats{Refused: 300, Loads: 302, Unsure: 2}) {
		t.Errorf("%+v", stats)
	}
}

func TestGuardGet_CoalescesRoundTrips(t *testing.T) {
	rdb := redistest.Start(t).Client()
	s := openShared(t, rdb, create)
	trips := redistest.RoundTrips(rdb)
	for limit, opts := range map[int64][]bloomsync.GuardOption{400: nil, 20: {bloomsync.TrustLocal()}} {
		guard := bloomsync.NewGuard(s, loadUpperCase, opts...)
		trips.Store(0)
		var group errgroup.Group
		for _, key := range expect.Named("absent", 1000) {
			group.Go(func() error {
				for range 20 {
					_, _ = guard.Get(ctx, key) // Stats has the outcome
				}
				return nil
			})
		}
		if expect.OK(t, group.Wait()); trips.Load() > limit || guard.Stats().Refused != 20_000 {
			t.Errorf("%d round trips, %+v", trips.Load(), guard.Stats())
		}
	}
}

func TestGuardGet_CoalescesLoadsAndRetriesCancelledLoad(t *testing.T) {
	_, rdb := startSerialServer(t)
	s := expect.Must(bloomsync.Open[int](ctx, rdb, name, create))
	defer func() { expect.OK(t, s.Close(ctx)) }()
	expect.OK(t, s.Add(ctx, 7))
	var loads atomic.Int32
	guard := bloomsync.NewGuard(s, func(ctx context.Context, key int) (int, error) {
		if loads.Add(1) == 1 {
			<-ctx.Done()
			return 0, ctx.Err()
		}
		time.Sleep(500 * time.Millisecond)
		return key * 2, nil
	})
	cancellable, cancel := context.WithCancel(ctx)
	first := runInBackground(func() error { return expect.ErrorOf(guard.Get(cancellable, 7)) })
	waitUntil(t, "the first load", func() bool { return loads.Load() == 1 })
	var group errgroup.Group
	for range 50 {
		group.Go(func() error {
			if value, err := guard.Get(ctx, 7); value != 14 {
				return errors.Join(errors.New("wrong value"), err)
			}
			return nil
		})
	}
	time.Sleep(100 * time.Millisecond)
	cancel()
	expect.Error(t, first(), context.Canceled)
	if expect.OK(t, group.Wait()); loads.Load() > 3 {
		t.Errorf("%d loads", loads.Load())
	}
}

func TestGuardGet_PropagatesLoaderPanic(t *testing.T) {
	_, rdb := startParallelServer(t)
	s := openShared(t, rdb, create)
	expect.OK(t, s.Add(ctx, "key"))
	defer func() {
		if text, _ := recover().(string); !strings.HasPrefix(text, "broken loader") {
			t.Errorf("recovered %q", text)
		}
	}()
	_, _ = bloomsync.NewGuard(s, func(context.Context, string) (int, error) { panic("broken loader") }).Get(ctx, "key")
}

func TestGuardGet_IgnoresErrorOfEarlierLoad(t *testing.T) {
	_, rdb := startParallelServer(t)
	s := openShared(t, rdb, create)
	expect.OK(t, s.Add(ctx, "key"))
	synctest.Test(t, func(t *testing.T) { // a key that may exist needs no round trip
		var committed atomic.Bool
		guard := bloomsync.NewGuard(s, func(context.Context, string) (string, error) {
			defer time.Sleep(time.Second)
			if !committed.Load() {
				return "", errDatabase
			}
			return "row", nil
		})
		early := runInBackground(func() error { return expect.ErrorOf(guard.Get(ctx, "key")) })
		synctest.Wait()
		committed.Store(true)
		if value, err := guard.Get(ctx, "key"); value != "row" {
			t.Errorf("got %q, %v", value, err)
		}
		expect.Error(t, early(), errDatabase)
	})
}

func TestGuardInsert_WaitsForBacklogCapacity(t *testing.T) {
	_, rdb := startParallelServer(t)
	guard := bloomsync.NewGuard(openShared(t, rdb, create, bloomsync.Backlog(1000), bloomsync.FailWhenFull()), loadUpperCase)
	for _, prefix := range expect.Named("batch", 20) {
		expect.OK(t, guard.InsertBatch(ctx, expect.Named(prefix, 600), func(context.Context) error { return nil }))
	}
}

func TestGuardInsert_KeysSurviveRebuildsWhileDisconnected(t *testing.T) {
	server, rdb := startParallelServer(t)
	proxy := server.Proxy()
	guard, other := bloomsync.NewGuard(openShared(t, proxy.Client(), create, noGrace), loadUpperCase), openShared(t, rdb)
	keys := expect.Named("row", 20_000) // more than one part of a pin
	expect.OK(t, guard.InsertBatch(ctx, keys, func(context.Context) error {
		assertContainsAfterSync(t, other, keys)
		proxy.Cut()
		defer proxy.Heal()
		for range 2 {
			expect.OK(t, other.Rebuild(ctx, newSource(nil), noGrace))
			expect.OK(t, checkContainsAll(other, keys))
		}
		return nil
	}))
	waitUntil(t, "the pin to go", func() bool { return len(listPinKeys(server)) == 0 })
}

func TestGuardInsert_RecreatesLostPin(t *testing.T) {
	server, rdb := startParallelServer(t)
	guard, other := bloomsync.NewGuard(openShared(t, rdb, create, noGrace), loadUpperCase), openShared(t, server.Client())
	expect.OK(t, guard.Insert(ctx, "row", func(context.Context) error {
		server.Do("del", listPinKeys(server)[0])
		waitUntil(t, "the pin", func() bool { return len(listPinKeys(server)) > 0 })
		expect.OK(t, other.Rebuild(ctx, newSource(nil), noGrace))
		return checkContainsAll(other, []string{"row"})
	}))
}

func TestGuardInsert_DoesNotCommitUnlessKeyIsStored(t *testing.T) {
	server, rdb := startSerialServer(t)
	proxy := server.Proxy()
	s := openShared(t, proxy.Client(), create)
	guard, lenient := bloomsync.NewGuard(s, loadUpperCase), bloomsync.NewGuard(s, loadUpperCase, bloomsync.CommitWhileDown())
	never := func(context.Context) error { t.Error("the row was committed"); return nil }

	expect.Error(t, guard.Insert(ctx, "row", func(context.Context) error { return errDatabase }), errDatabase)
	if left := rdb.TTL(ctx, listPinKeys(server)[0]).Val(); left < 59*time.Minute || left > 2*time.Hour {
		t.Errorf("the pin of a commit whose outcome is unknown lives for %v", left)
	}
	expect.Error(t, guard.Insert(ctx, "row", nil), bloomsync.ErrInvalid)
	expect.Error(t, bloomsync.NewGuard(openShared(t, rdb, bloomsync.ReadOnly()), loadUpperCase).Insert(ctx, "row", never), bloomsync.ErrReadOnly)
	proxy.Cut()
	late := guard.Insert(newTimeoutContext(t, time.Second), "row", never)
	if expect.Error(t, late, context.DeadlineExceeded); strings.Count(late.Error(), "deadline exceeded") != 1 {
		t.Errorf("the error is %q", late)
	}
	proxy.Heal()
	expect.OK(t, s.Sync(ctx))
	server.Configure("maxmemory", 1)
	for _, g := range []*bloomsync.Guard[string, string]{guard, lenient} { // other processes still get answers
		if err := g.Insert(ctx, "row", never); err == nil || !strings.Contains(err.Error(), "OOM") {
			t.Errorf("under maxmemory: %v", err)
		}
	}
	server.Configure("maxmemory", 0)
	expect.OK(t, bloomsync.Delete(ctx, rdb, name))
	isLease := func(key string) bool { return strings.Contains(key, ":lease:") } // an audit can take one meanwhile, which expires
	if left := slices.DeleteFunc(server.Keys("*"), isLease); !slices.Equal(left, []string{metaKey}) {
		t.Errorf("Delete has left %q", left)
	}
	expect.Error(t, s.Sync(ctx), bloomsync.ErrNotFound)
	expect.Error(t, lenient.Insert(ctx, "row", never), bloomsync.ErrNotFound)
}

func TestCommitWhileDown_TransientErrorOrCheckpointIsNotOutage(t *testing.T) {
	server, rdb := startSerialServer(t)
	s := openShared(t, rdb, create)
	guard, other := bloomsync.NewGuard(s, loadUpperCase, bloomsync.CommitWhileDown()), openShared(t, server.Client())
	insert := func(key string) {
		expect.OK(t, guard.Insert(ctx, key, func(context.Context) error { assertContainsAfterSync(t, other, []string{key}); return nil }))
	}
	redistest.Intercept(t, rdb, isScript("bloomsync:{f}:pins", 1, 0).Nth(1), func(func() error) error { return errors.New("connection reset") })
	insert("after a transient error")

	// The log is full, and another process holds the lease on checkpoints.
	server.Do("set", "bloomsync:{f}:lease:checkpoint", "other", "px", 1500)
	server.Do("hincrby", metaKey, "written", 100<<20)
	insert("during a checkpoint")
	if guard.Stats().Unsent > 0 {
		t.Errorf("%+v", guard.Stats())
	}
}

func TestCommitWhileDown_SendsKeysAfterReconnect(t *testing.T) {
	server, rdb := startParallelServer(t)
	proxy, db := server.Proxy(), newTable(0)
	guard := bloomsync.NewGuard(openShared(t, proxy.Client(), create), loadUpperCase, bloomsync.CommitWhileDown())
	insert := func(key string) {
		expect.OK(t, guard.Insert(newTimeoutContext(t, 8*time.Second), key, func(context.Context) error { db.commit(key); return nil }))
		expect.Must(guard.Get(ctx, key))
	}
	proxy.Mute()
	insert("while silent")
	proxy.Cut()
	insert("while down")
	proxy.Heal()
	waitForConvergence(t, rdb, []string{"while silent", "while down"})
	if stats := guard.Stats(); stats.Unsent != 2 {
		t.Errorf("%+v", stats)
	}
}

func TestGuard_LoaderThatCallsGoexitIsAnError(t *testing.T) {
	_, rdb := startParallelServer(t)
	s := openShared(t, rdb, create)
	expect.OK(t, s.Add(ctx, "key"))
	guard := bloomsync.NewGuard(s, func(context.Context, string) (int, error) {
		runtime.Goexit()
		return 0, nil
	})
	for range 2 {
		if _, err := guard.Get(newTimeoutContext(t, recoveryTimeout), "key"); err == nil || !strings.Contains(err.Error(), "Goexit") {
			t.Fatalf("Get returned %v, expected an error that names Goexit", err)
		}
	}
}
