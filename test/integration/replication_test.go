package integration

import (
	"context"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func TestReplication_KeyReachesOtherReplicas(t *testing.T) {
	server, rdb := startParallelServer(t)
	expect.Error(t, expect.ErrorOf(bloomsync.Open[string](ctx, rdb, name)), bloomsync.ErrNotFound)
	a, b := openShared(t, rdb, bloomsync.CreateIfMissing(5000, 0.01)), openShared(t, server.Client(), bloomsync.CreateIfMissing(5, 0.5))
	if b.Stats().Capacity != 5000 {
		t.Errorf("the stored sizes must win: %+v", b.Stats())
	}
	for _, key := range expect.Named("key", 200) {
		if expect.Must(b.Test(key)) {
			t.Fatalf("%s is present before it is added", key)
		}
		expect.OK(t, a.Add(ctx, key))
		if !expect.Must(a.Test(key)) || !expect.Must(a.Filter()).Test(key) {
			t.Fatalf("%s is absent where it was added", key)
		}
		if expect.OK(t, a.Flush(ctx)); !expect.Must(b.TestFresh(ctx, key)) {
			t.Fatalf("%s is absent after Flush and TestFresh", key)
		}
	}
	expect.OK(t, a.Add(ctx, "unasked"))
	waitUntil(t, "the key to arrive by itself", func() bool { return expect.Must(b.Test("unasked")) })
	if s := b.Status(); s.Doubt != nil || !s.Connected || s.Polling || s.Errors+s.Reloads > 0 {
		t.Errorf("%+v", s)
	}
}

func TestReplication_IntegerKeysAndWideDigests(t *testing.T) {
	_, rdb := startParallelServer(t)
	ints := expect.Must(bloomsync.Open[int32](ctx, rdb, "ints", bloomsync.CreateIfMissing(100, 0.001)))
	expect.OK(t, ints.AddBatch(ctx, []int32{-1, 5}))
	expect.OK(t, ints.Close(ctx))
	filtertest.AssertContainsAll(t, expect.Must(bloomsync.Load[int64](ctx, rdb, "ints")), []int64{-1, 5})
	keys := addAndFlush(t, openShared(t, rdb, bloomsync.CreateIfMissing(100, 1e-12)), "key", expect.Scaled(30_000))
	assertContainsAfterSync(t, openShared(t, rdb), keys)
}

func TestReplication_OpenUnderLoadMissesNoKeys(t *testing.T) {
	server, rdb := startParallelServer(t)
	w := startWriter(t, openShared(t, rdb, bloomsync.CreateIfMissing(1000, 0.01)), "key", expect.Scaled(expect.Scaled(15_000)))
	for range 8 {
		w.waitForProgress(t)
		before := w.acknowledged()
		s := openShared(t, server.Client())
		expect.OK(t, checkContainsAll(s, before))
		filtertest.AssertContainsAll(t, loadFilter(t, rdb), before)
		expect.OK(t, s.Close(ctx))
	}
}

func TestReplication_SaveReplaceAndDelete(t *testing.T) {
	server, rdb := startParallelServer(t)
	s := openShared(t, server.Client(), bloomsync.CreateIfMissing(1000, 0.001))
	added, saved, replaced := addAndFlush(t, s, "added", 100), expect.Named("saved", 3000), expect.Named("replaced", 100)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(saved, 1000, 0.001)))
	assertContainsAfterSync(t, s, added, saved)

	expect.OK(t, bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(replaced, 500, 1e-10, bloomsync.Seed(3))))
	assertContainsAfterSync(t, s, replaced)
	assertAbsentAfterSync(t, s, slices.Concat(added, saved))
	after := addAndFlush(t, s, "after", 100)
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), after)

	expect.OK(t, bloomsync.Delete(ctx, rdb, name))
	expect.Error(t, s.Sync(ctx), bloomsync.ErrNotFound)
	expect.Error(t, s.Add(ctx, "late"), bloomsync.ErrNotFound)
	if found, err := s.Test("key"); !found {
		t.Errorf("Test on a deleted filter returned false, %v", err)
	} else {
		expect.Error(t, err, bloomsync.ErrNotFound)
	}
	expect.Error(t, getLoadError(rdb), bloomsync.ErrNotFound)

	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(saved, 5000, 0.001)))
	assertContainsAfterSync(t, s, saved)
	assertAbsentAfterSync(t, s, after)
	expect.OK(t, bloomsync.Replace(ctx, rdb, name, expect.Must(bloomsync.New[int](10, 0.01))))
	expect.Error(t, s.Sync(ctx), bloomsync.ErrMismatch)
	expect.Error(t, expect.ErrorOf(s.Test("key")), bloomsync.ErrMismatch)
}

func TestReplication_FlushDoesNotWaitForTransfer(t *testing.T) {
	t.Parallel()
	saved := expect.Named("saved", 1000)
	for description, c := range map[string]struct {
		transfer redistest.Match
		cause    func(other redis.UniversalClient, s *shared) error
	}{
		"of a Save": {isShardRead, func(other redis.UniversalClient, _ *shared) error {
			return bloomsync.Save(ctx, other, name, filtertest.NewFilter(saved, multiShardCapacity, 0.01))
		}},
		"of a Replace": {isShardRead, func(other redis.UniversalClient, _ *shared) error {
			return bloomsync.Replace(ctx, other, name, filtertest.NewFilter(saved, multiShardCapacity, 0.01))
		}},
		"of its own Rebuild": {isShardMerge, func(_ redis.UniversalClient, s *shared) error {
			return s.Rebuild(ctx, newSource(saved), noGrace)
		}},
	} {
		t.Run(description, func(t *testing.T) {
			server, rdb := startParallelServer(t)
			s := openShared(t, rdb, create)
			stalled := pauseAt(t, rdb, c.transfer)
			caused := runInBackground(func() error { return c.cause(server.Admin, s) })
			stalled.await(t)
			keys := addAndFlush(t, s, "meanwhile", 100)
			filtertest.AssertContainsAll(t, loadFilter(t, server.Admin), keys)
			expect.OK(t, checkContainsAll(s, keys))
			stalled.release()
			expect.OK(t, caused())
			assertContainsAfterSync(t, s, saved, keys)
		})
	}
}

func TestReplication_ReadOnlyReplicaWritesNothing(t *testing.T) {
	server, rdb := startParallelServer(t)
	writer, reader := openShared(t, rdb, create), openShared(t, server.Client(), bloomsync.ReadOnly())
	keys := addAndFlush(t, writer, "key", 1000)
	assertContainsAfterSync(t, reader, keys)
	expect.Error(t, reader.Add(ctx, "key"), bloomsync.ErrReadOnly)
	expect.Error(t, expect.ErrorOf(reader.AddIfNew(ctx, "key")), bloomsync.ErrReadOnly)
	if s := reader.Status(); s.Errors > 0 {
		t.Errorf("%+v", s)
	}

	expect.OK(t, writer.Close(ctx))
	server.Do("flushall")
	expect.Error(t, reader.Sync(newTimeoutContext(t, 300*time.Millisecond)), context.DeadlineExceeded)
	later := addAndFlush(t, openShared(t, rdb, create), "later", 1000)
	assertContainsAfterSync(t, reader, keys, later)
}

func TestReplication_FreshBatchTakesOneRoundTrip(t *testing.T) {
	server, rdb := startSerialServer(t)
	server.Do("acl", "setuser", "nochannels", "on", ">password", "~*", "+@all", "resetchannels") // so that only the call fetches the key
	asking := redistest.NewClient(t, &redis.Options{Addr: server.Addr, Username: "nochannels", Password: "password"})
	writer := openShared(t, rdb, create, bloomsync.Mirror())
	page, found := expect.Named("id", 100), make([]bool, 100)
	for _, reader := range []interface {
		TestFreshBatch(context.Context, []string, []bool) error
	}{openShared(t, asking), openRemote(t, asking)} {
		trips, minRoundTrips := redistest.RoundTrips(asking), int64(100)
		for i := range 10 { // a poll can come in between
			expect.OK(t, writer.Add(ctx, page[i]))
			expect.OK(t, writer.Flush(ctx))
			before := trips.Load()
			if expect.OK(t, reader.TestFreshBatch(ctx, page, found)); !found[i] || expect.CountTrue(found) > 10 {
				t.Fatalf("got %v", found)
			}
			minRoundTrips = min(minRoundTrips, trips.Load()-before)
		}
		if minRoundTrips != 1 {
			t.Errorf("%d round trips", minRoundTrips)
		}
		cancelled, cancel := context.WithCancel(ctx)
		if cancel(); reader.TestFreshBatch(cancelled, page, found) == nil || expect.CountTrue(found) != len(found) {
			t.Errorf("with a cancelled context: %v", found)
		}
	}
}

func TestReplicas_ReportsRespondingAndSilentReplicas(t *testing.T) {
	server, rdb := startParallelServer(t)
	waitForReplicaCounts := func(answers, silent int) (replicas []bloomsync.Replica) {
		t.Helper()
		redistest.WaitUntil(t, 30*time.Second, func() (err error) {
			var gotSilent int
			if replicas, gotSilent, err = bloomsync.Replicas(ctx, rdb, name); err == nil && (len(replicas) != answers || gotSilent != silent) {
				return fmt.Errorf("%+v answer and %d are silent", replicas, gotSilent)
			}
			return err
		})
		return replicas
	}
	waitForReplicaCounts(0, 0)
	frozen := server.Proxy()
	openShared(t, rdb, create)
	openShared(t, rdb, bloomsync.ReadOnly())
	openShared(t, frozen.Client())
	openShared(t, redistest.NewClient(t, &redis.Options{Addr: server.Addr, DB: 1}), create) // it subscribes to the same channel
	for _, r := range waitForReplicaCounts(3, 0) {
		if r.PID != os.Getpid() || r.Host != expect.Must(os.Hostname()) || r.Stale || r.Lag <= 0 {
			t.Errorf("%+v", r)
		}
	}
	frozen.Mute()
	if replicas, silent, err := bloomsync.Replicas(ctx, rdb, name); err != nil || len(replicas) > 2 || silent < 1 {
		t.Errorf("with one frozen: %+v, %d, %v", replicas, silent, err)
	}
	frozen.Cut()
}
