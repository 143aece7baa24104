package integration

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func TestRemote_MatchesShared(t *testing.T) {
	server, rdb := startParallelServer(t)
	for _, rate := range []float64{0.6, 0.25, 0.1, 0.01, 1e-9} {
		for _, capacity := range []uint64{1000, multiShardCapacity} {
			expect.OK(t, bloomsync.Delete(ctx, rdb, name))
			remote, s := openRemote(t, rdb, bloomsync.CreateIfMissing(capacity, rate)), openShared(t, server.Client())
			keys := expect.Named("remote", expect.Scaled(10_000))
			expect.OK(t, remote.AddBatch(ctx, keys[1:]))
			expect.OK(t, remote.Add(ctx, keys[0]))
			keys = append(keys, addAndFlush(t, s, "shared", 500)...)
			assertContainsAfterSync(t, s, keys)
			expect.OK(t, checkRemoteContainsAll(remote, keys))

			// Keys in the log's tail give no false positives together with those in the shards.
			expect.OK(t, bloomsync.StartMirroring(ctx, rdb, name))
			waitForCheckpoint(t, rdb)
			expect.OK(t, checkRemoteContainsAll(remote, keys)) // after which it drops its cached tail
			asked := expect.Named("absent", 10_000)
			locally, remotely := make([]bool, len(asked)), make([]bool, len(asked))
			expect.OK(t, errors.Join(s.TestBatch(asked, locally), remote.TestBatch(ctx, asked, remotely)))
			for i := range 50 {
				remotely[i] = expect.Must(remote.Test(ctx, asked[i]))
			}
			if !slices.Equal(locally, remotely) || float64(expect.CountTrue(remotely)) > 1.1*rate*float64(len(asked)) {
				t.Errorf("rate %v: %d false positives locally and %d remotely", rate, expect.CountTrue(locally), expect.CountTrue(remotely))
			}
			if got, expected := expect.Must(remote.Stats(ctx)), s.Stats(); got.EstimatedKeys != expected.EstimatedKeys || got.Bytes != expected.Bytes {
				t.Errorf("Remote says %+v, and Shared %+v", got, expected)
			}
			expect.OK(t, errors.Join(s.Close(ctx), remote.Close(ctx)))
		}
	}
}

func TestRemote_LookupTakesOneRoundTrip(t *testing.T) {
	server, rdb := startParallelServer(t)
	remote := openRemote(t, rdb, bloomsync.CreateIfMissing(100, 1e-6), bloomsync.AllowUnmirrored()) // no checkpoint is due during the test
	expect.OK(t, remote.AddBatch(ctx, expect.Named("key", 3000)))
	expect.OK(t, remote.Close(ctx))
	expect.Error(t, expect.ErrorOf(remote.Test(ctx, "key")), bloomsync.ErrClosed)
	remote, writer := openRemote(t, rdb), openRemote(t, server.Client())
	trips := redistest.RoundTrips(rdb)
	for i, expectedTrips := range []int64{1, 1, 2, 1, 1} { // the third finds that an idle filter has been written to
		var keys []string
		if i > 1 {
			keys = expect.Named(fmt.Sprint("logged", i), 1)
			expect.OK(t, writer.AddBatch(ctx, keys))
		}
		before, found := trips.Load(), make([]bool, len(keys)+1)
		expect.OK(t, remote.TestBatch(ctx, append(keys, "absent"), found))
		if tripCount := trips.Load() - before; tripCount != expectedTrips || slices.Index(found, false) != len(keys) {
			t.Errorf("lookup %d: %v in %d round trips, expected %d", i, found, tripCount, expectedTrips)
		}
	}
}

func TestRemote_AddTakesOneRoundTripPerEntry(t *testing.T) {
	_, rdb := startParallelServer(t)
	r, keys := openRemote(t, rdb, bloomsync.CreateIfMissing(1_000_000, 0.01), bloomsync.AllowUnmirrored()), expect.Named("key", 100_000)
	expect.OK(t, r.Add(ctx, "loads the scripts"))
	trips := redistest.RoundTrips(rdb)
	expect.OK(t, errors.Join(r.Add(ctx, "single"), r.AddBatch(ctx, keys)))
	if expected := int64(1 + 7); trips.Load() != expected { // an entry has 16,384 keys
		t.Errorf("%d round trips, expected %d", trips.Load(), expected)
	}
	expect.OK(t, checkRemoteContainsAll(r, keys))
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), keys)
}

func TestRemote_FollowsReplaceAndDelete(t *testing.T) {
	_, rdb := startParallelServer(t)
	remote := openRemote(t, rdb, create)
	expect.OK(t, remote.Add(ctx, "old"))
	reader := openRemote(t, rdb)
	expect.OK(t, bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter([]string{"new"}, 100, 1e-9, bloomsync.Seed(5))))
	expect.OK(t, remote.Add(ctx, "later"))
	if expect.Must(reader.Test(ctx, "old")) {
		t.Error("a replaced key is present")
	}
	expect.OK(t, checkRemoteContainsAll(reader, []string{"new", "later"}))
	expect.OK(t, bloomsync.Delete(ctx, rdb, name))
	expect.Error(t, remote.Add(ctx, "late"), bloomsync.ErrNotFound)
	expect.Error(t, checkRemoteContainsAll(reader, []string{"any"}), bloomsync.ErrNotFound)
}

func TestRemote_LostShardFailsOpen(t *testing.T) {
	server, rdb := startParallelServer(t)
	keys := expect.Named("key", 300)
	for _, description := range []string{"missing shard", "short shard", "zeroed shard", "wrong-type shard", "misplaced shard", "missing meta"} {
		expect.OK(t, bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(keys, multiShardCapacity, 0.01), bloomsync.Mirror()))
		remote := openRemote(t, rdb)
		corruptions[description](server, listShardKeys(server)[0])
		expect.Error(t, checkRemoteContainsAll(remote, keys), bloomsync.ErrCorrupt)
		if err := remote.AddBatch(ctx, keys); err != nil { // an append needs only the count of some shards' bits
			expect.Error(t, err, bloomsync.ErrCorrupt)
		}
		expect.Error(t, checkRemoteContainsAll(remote, keys), bloomsync.ErrCorrupt)
	}
}

func TestRemote_WritersBoundLogAndGrowFilter(t *testing.T) {
	server, rdb := startParallelServer(t)
	var all []string
	for i := range 60 { // short-lived processes, with 4.8 MB of digests in all
		remote, keys := openRemote(t, rdb, bloomsync.CreateIfMissing(20_000, 0.01)), expect.Named(fmt.Sprint(i), expect.Scaled(10_000))
		expect.OK(t, remote.AddBatch(ctx, keys))
		all = append(all, keys...)
		if size := server.KeyMemory(logKey); size > 2500<<10 {
			t.Fatalf("the log takes %d bytes", size)
		}
		if i == 30 {
			expect.OK(t, errors.Join(remote.Close(ctx), bloomsync.StartMirroring(ctx, rdb, name)))
			waitForCheckpoint(t, rdb)
			server.Do("del", logKey)
			expect.OK(t, checkRemoteContainsAll(openRemote(t, rdb), all))
		}
	}
	f := loadFilter(t, rdb)
	filtertest.AssertContainsAll(t, f, all)
	filtertest.AssertFalsePositiveRate(t, f, 0.01)
}

func TestRemote_UnmirroredFilter(t *testing.T) {
	_, rdb := startParallelServer(t)
	s := openShared(t, rdb, bloomsync.CreateIfMissing(1000, 0.001))
	saved := addAndFlush(t, s, "saved", 500)
	waitForCheckpoint(t, rdb)
	logged := addAndFlush(t, s, "logged", 400)
	r := openRemote(t, rdb)
	expect.OK(t, checkRemoteContainsAll(r, saved, logged))
	assertOneWinner(t, expect.Named("claimed", 20), r, s)
	assertContainsAfterSync(t, s, saved, logged)
	expect.OK(t, s.Close(ctx))

	// With no replica, the Remotes must grow the filter and save its log themselves.
	added := expect.Named("added", expect.Scaled(1_200_000))
	for few := range slices.Chunk(added[:3000], 100) {
		expect.OK(t, openRemote(t, rdb).AddBatch(ctx, few))
	}
	expect.OK(t, r.AddBatch(ctx, added[3000:]))
	expect.OK(t, checkRemoteContainsAll(r, saved, logged, added[:4000], added[len(added)-1000:]))
	absent, found := expect.Named("absent", 8000), make([]bool, 8000)
	if expect.OK(t, r.TestBatch(ctx, absent, found)); expect.CountTrue(found) > 20 {
		t.Errorf("%d of 8000 absent keys are present", expect.CountTrue(found))
	}
	expect.OK(t, r.Close(ctx))
	assertContainsAfterSync(t, openShared(t, rdb), saved, logged, added)
	if stats := loadFilter(t, rdb).Stats(); stats.FalsePositiveRate > 0.001 || expect.Must(bloomsync.Inspect(ctx, rdb, name)).Mirrored {
		t.Errorf("%+v", stats)
	}
}

func TestRemote_LostLogFailsOpen(t *testing.T) {
	server, rdb := startParallelServer(t)
	keys := expect.Named("key", 100)
	expect.OK(t, openRemote(t, rdb, create, bloomsync.AllowUnmirrored()).AddBatch(ctx, keys))
	server.Do("del", logKey)
	r := openRemote(t, rdb)
	expect.Error(t, checkRemoteContainsAll(r, keys), bloomsync.ErrCorrupt)
	expect.Error(t, r.Add(ctx, "later"), bloomsync.ErrCorrupt)
}

func TestRemote_ResendsKeysAfterRestartFromOlderDump(t *testing.T) {
	t.Parallel()
	for description, call := range map[string]func(*bloomsync.Remote[string]) error{
		"Test": func(r *bloomsync.Remote[string]) error { return checkRemoteContainsAll(r, []string{"claimed"}) },
		"concurrent Tests": func(r *bloomsync.Remote[string]) error {
			var group errgroup.Group
			for range 8 {
				group.Go(func() error { return checkRemoteContainsAll(r, expect.Named("key", 100), []string{"claimed"}) })
			}
			return group.Wait()
		},
		"Add":   func(r *bloomsync.Remote[string]) error { return r.Add(ctx, "later") },
		"Close": func(r *bloomsync.Remote[string]) error { return r.Close(ctx) },
	} {
		t.Run(description, func(t *testing.T) {
			server, rdb := startParallelServer(t)
			r, removed, keys := openRemote(t, rdb, create), expect.Named("removed", 1000), expect.Named("key", 20_000)
			expect.OK(t, r.AddBatch(ctx, removed))
			expect.OK(t, bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(nil, 100_000, 0.01)))
			dump := server.Dump()
			expect.OK(t, errors.Join(r.AddBatch(ctx, keys), expect.ErrorOf(r.AddIfNew(ctx, "claimed"))))
			server.RestartFrom(dump)
			if description == "Add" {
				time.Sleep(time.Second) // the age at which an append reads the server's identity again
			}
			expect.OK(t, call(r))
			f, found := loadFilter(t, rdb), make([]bool, len(removed))
			filtertest.AssertContainsAll(t, f, keys, []string{"claimed"})
			if f.TestBatch(removed, found); expect.CountTrue(found) > 10 {
				t.Errorf("%d keys from before the Replace are back", expect.CountTrue(found))
			}
		})
	}
}

func TestRemote_WaitsForRedisReplicas(t *testing.T) {
	server, rdb := startParallelServer(t)
	r := openRemote(t, rdb, create, bloomsync.WaitForReplicas(1))
	expect.Error(t, r.Add(newTimeoutContext(t, 600*time.Millisecond), "unconfirmed"), context.DeadlineExceeded)
	won, err := r.AddIfNew(newTimeoutContext(t, 600*time.Millisecond), "undecided")
	if expect.Error(t, err, bloomsync.ErrUndecided); won {
		t.Error("an unconfirmed claim has won")
	}
	replica := server.StartReplica()
	expect.OK(t, r.Add(ctx, "confirmed"))
	if !expect.Must(r.AddIfNew(ctx, "claimed")) {
		t.Error("a confirmed claim has lost")
	}
	replica.Do("replicaof", "no", "one")
	expect.OK(t, checkRemoteContainsAll(openRemote(t, replica.Client()), []string{"confirmed", "claimed"}))
	expect.Error(t, expect.ErrorOf(bloomsync.OpenRemote[string](ctx, rdb, name, bloomsync.WaitForReplicas(-1))), bloomsync.ErrInvalid)
}

func TestRemote_DoesNotResendKeysOfExpiredFilter(t *testing.T) {
	server, rdb := startParallelServer(t)
	r := openRemote(t, rdb, create)
	expect.OK(t, errors.Join(r.Add(ctx, "expired"), bloomsync.Expire(ctx, rdb, name, 50*time.Millisecond)))
	waitUntil(t, "the filter to expire", func() bool { return errors.Is(getLoadError(rdb), bloomsync.ErrNotFound) })
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, 1000, 0.01)))
	server.RestartFrom(server.Dump())
	if expect.OK(t, r.Close(ctx)); loadFilter(t, rdb).Test("expired") {
		t.Error("the expired key is back")
	}
}

func TestRemote_LookupNoticesLossOfKeyJustAdded(t *testing.T) {
	server, rdb := startParallelServer(t)
	r, dump := openRemote(t, rdb, create), server.Dump()
	expect.OK(t, r.Add(ctx, "lost"))
	server.RestartFrom(dump)
	expect.OK(t, openRemote(t, server.Client()).Add(ctx, "with a later stamp"))
	expect.OK(t, checkRemoteContainsAll(r, []string{"lost"}))
}

func TestRemote_CloseWaitsForFailoverOrReportsIt(t *testing.T) {
	server, _ := startParallelServer(t)
	proxy := server.Proxy()
	first, second, dump := openRemote(t, proxy.Client(), create), openRemote(t, proxy.Client()), server.Dump()
	expect.OK(t, errors.Join(first.Add(ctx, "first"), second.Add(ctx, "second")))
	proxy.Cut()
	server.RestartFrom(dump)
	expect.Error(t, first.Close(ctx), bloomsync.ErrStale)
	defer time.AfterFunc(300*time.Millisecond, proxy.Heal).Stop()
	expect.OK(t, second.Close(ctx))
	filtertest.AssertContainsAll(t, loadFilter(t, server.Client()), []string{"second"})
}

func TestRemote_ManyWritersCommitOncePerPeriod(t *testing.T) {
	server, rdb := startParallelServer(t)
	writers := make([]*bloomsync.Remote[string], 20)
	for i := range writers {
		writers[i] = openRemote(t, rdb, create)
	}
	versions, start := map[string]bool{}, time.Now()
	for i := range 3 * len(writers) {
		time.Sleep(50 * time.Millisecond)
		expect.OK(t, writers[i%len(writers)].Add(ctx, fmt.Sprint("key", i)))
		versions[server.Admin.HGet(ctx, metaKey, "version").Val()] = true
	}
	// Two writers can both find a checkpoint due, and take the lease one after the other.
	if maxVersions := 1 + 2*int(time.Since(start)/time.Second); len(versions) > maxVersions {
		t.Errorf("%d versions in %v, expected at most %d", len(versions), time.Since(start), maxVersions)
	}
}

func TestReplace_AppendsDuringUploadDoNotBlockWriters(t *testing.T) {
	server, rdb := startParallelServer(t)
	writer, replacing := openRemote(t, rdb, bloomsync.CreateIfMissing(10_000_000, 0.01)), server.Client()
	redistest.Before(t, replacing, isCommit.Nth(1), func() { expect.OK(t, writer.AddBatch(ctx, expect.Named("replaced", 100_000))) })
	expect.OK(t, bloomsync.Replace(ctx, replacing, name, filtertest.NewFilter(nil, 100_000, 0.01)))
	expect.OK(t, openRemote(t, rdb).Add(newTimeoutContext(t, recoveryTimeout), "later"))
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), []string{"later"})
}
