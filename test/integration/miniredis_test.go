package integration

import (
	"context"
	"errors"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/bitmap"
	"github.com/bloomsync/bloomsync/group"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func startMiniredis(t *testing.T) (*miniredis.Miniredis, *redis.Client) {
	t.Parallel()
	server := miniredis.RunT(t)
	// miniredis runs in this process, where the other tests can starve it.
	return server, redistest.NewClient(t, &redis.Options{Addr: server.Addr(), ReadTimeout: time.Minute})
}

// The simulator runs the scripts on miniredis's data with an EVAL of its own. This is miniredis as it comes.
func TestMiniredis_RunsScripts(t *testing.T) {
	_, rdb := startMiniredis(t)
	a := openShared(t, rdb, bloomsync.CreateIfMissing(1000, 0.01), bloomsync.Mirror())
	b, remote := openShared(t, rdb), openRemote(t, rdb)
	grown, saved, rows := addAndFlush(t, a, "grown", 3000), expect.Named("saved", 10), expect.Named("row", 100)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(saved, 1000, 0.01)))
	assertContainsAfterSync(t, b, grown, saved)
	expect.OK(t, checkRemoteContainsAll(remote, grown, saved))
	if first, second := expect.Must(a.AddIfNew(ctx, "claim")), expect.Must(remote.AddIfNew(ctx, "claim")); !first || second {
		t.Errorf("the claims give %v and %v", first, second)
	}
	expect.OK(t, a.Rebuild(ctx, newSource(rows), noGrace))
	assertAbsentAfterSync(t, b, grown)
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), rows)
	expect.OK(t, bloomsync.Delete(ctx, rdb, name))
	expect.Error(t, b.Sync(ctx), bloomsync.ErrNotFound)
}

func TestMiniredis_RunsGuard(t *testing.T) {
	_, rdb := startMiniredis(t)
	rows := expect.Named("row", 100)
	s, err := bloomsync.OpenFrom(ctx, rdb, name, newSource(rows), bloomsync.CreateIfMissing(1000, 1e-6), noGrace)
	guard := bloomsync.NewGuard(closeOnCleanup(t, s, err), func(_ context.Context, key string) (string, error) { return key, nil })
	// A guard asks the loader when Redis is slow, as miniredis is beside the other tests.
	waitUntil(t, "a refusal", func() bool { return errors.Is(expect.ErrorOf(guard.Get(ctx, "new")), bloomsync.ErrAbsent) })
	expect.OK(t, errors.Join(guard.Insert(ctx, "new", succeed), expect.ErrorOf(guard.Get(ctx, "new")), expect.ErrorOf(guard.Get(ctx, rows[0]))))
	if first, second := expect.Must(s.Once(ctx, "job", succeed)), expect.Must(openShared(t, rdb).Once(ctx, "job", succeed)); !first || second {
		t.Errorf("Once returned %v and %v", first, second)
	}
	expect.OK(t, s.Rebuild(ctx, newSource(rows), noGrace, bloomsync.Mirror()))
	remote, many := openRemote(t, rdb), expect.Named("many", expect.Scaled(20_000))
	expect.OK(t, errors.Join(remote.AddBatch(ctx, many), checkRemoteContainsAll(remote, rows, many), expect.ErrorOf(remote.Stats(ctx)), remote.Close(ctx)))
	expect.OK(t, errors.Join(expect.ErrorOf(bloomsync.Verify(ctx, rdb, name)), bloomsync.Replace(ctx, rdb, "other", filtertest.NewFilter(rows, 1000, 0.01))))
	if info := expect.Must(bloomsync.Inspect(ctx, rdb, name)); !info.Mirrored || s.Status().Errors > 0 {
		t.Errorf("%+v, %+v", info, s.Status())
	}
}

func TestMiniredis_FastForwardExpiresFilter(t *testing.T) {
	for _, protocol := range []int{2, 3} {
		server := miniredis.RunT(t)
		rdb := redistest.NewClient(t, &redis.Options{Addr: server.Addr(), Protocol: protocol})
		s := openShared(t, rdb, bloomsync.CreateIfMissing(1000, 0.01), bloomsync.TTL(time.Hour), bloomsync.Mirror())
		keys, remote := addAndFlush(t, s, "key", 10), openRemote(t, rdb)
		server.FastForward(59 * time.Minute)
		expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter([]string{"a commit between"}, 1000, 0.01)))
		assertContainsAfterSync(t, s, keys)
		server.FastForward(2 * time.Minute)
		for _, err := range []error{s.Sync(ctx), expect.ErrorOf(s.Test(keys[0])), expect.ErrorOf(remote.Test(ctx, keys[0])), getLoadError(rdb)} {
			expect.Error(t, err, bloomsync.ErrNotFound)
		}
		filtertest.AssertContainsNone(t, expect.Must(openShared(t, rdb, create).Filter()), keys)
		expect.OK(t, bloomsync.Expire(ctx, rdb, name, time.Minute))
		server.FastForward(time.Minute)
		expect.Error(t, getLoadError(rdb), bloomsync.ErrNotFound)
	}
}

func TestMiniredis_ReplicaRestoresFilter(t *testing.T) {
	server, rdb := startMiniredis(t)
	s := openShared(t, rdb, bloomsync.CreateIfMissing(1000, 0.01))
	keys := addAndFlush(t, s, "key", 10)
	server.FlushAll()
	assertContainsAfterSync(t, s, keys)
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), keys)
}

func TestMiniredis_WindowExpiresKeys(t *testing.T) {
	rdb := redistest.NewClient(t, &redis.Options{Addr: miniredis.RunT(t).Addr()}) // not in parallel: the claim must fit in the window
	s := openShared(t, rdb, bloomsync.CreateIfMissing(1000, 1e-6, bloomsync.Window(time.Second)))
	if !expect.Must(s.AddIfNew(ctx, "key")) {
		t.Fatal("the key is not new")
	}
	waitUntil(t, "the key to go", func() bool { return !expect.Must(s.TestFresh(ctx, "key")) })
}

func TestMiniredis_RunsGroupsAndBitmaps(t *testing.T) {
	server, rdb := startMiniredis(t)
	g, keys := expect.Must(group.New[string](rdb, "seen", 100, 1e-6, group.TTL(time.Hour))), expect.Named("item", 400)
	expect.OK(t, g.AddBatch(ctx, "ann", keys[:90]))
	for part := range slices.Chunk(keys[90:], 50) {
		expect.OK(t, g.AddBatch(ctx, "ann", part))
	}
	filtertest.AssertContainsAll(t, expect.Must(g.Filter(ctx, "ann")), keys)

	b := expect.Must(bitmap.New(1000))
	expect.OK(t, errors.Join(b.Set(7), bitmap.Replace(ctx, rdb, "active", b), rdb.Expire(ctx, "active", time.Hour).Err()))
	live := expect.Must(bitmap.Open(ctx, rdb, "active", 1000))
	expect.OK(t, errors.Join(live.Set(ctx, 8), b.Set(999), bitmap.Save(ctx, rdb, "active", b), live.Refresh(ctx)))
	if !live.Get(7) || !live.Get(8) || !live.Get(999) || live.Bitmap().Count() != 3 {
		t.Errorf("the bitmap has %d IDs", live.Bitmap().Count())
	}
	if server.FastForward(time.Hour); len(server.Keys()) > 0 || !expect.Must(g.AddIfNew(ctx, "ann", keys[0])) {
		t.Errorf("after their TTL, %q are left", server.Keys())
	}
}

func TestMiniredis_IsNotLinkedIntoLibrary(t *testing.T) {
	linked := string(expect.Must(exec.Command("go", "list", "-C", "../..", "-deps", ".", "./group", "./bitmap", "./redisbloom", "./cmd/bloomsync").Output()))
	if !strings.Contains(linked, "go-redis") || strings.Contains(linked, "miniredis") {
		t.Error(linked)
	}
}
