package integration

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
)

func TestWindow_KeysExpireWithinBoundsOnEveryHandle(t *testing.T) {
	server, rdb := startParallelServer(t)
	const window = 2 * time.Second
	windowed := bloomsync.CreateIfMissing(10_000, 1e-6, bloomsync.Window(window))
	a, b, remote := openShared(t, rdb, windowed, bloomsync.Mirror()), openShared(t, server.Client()), openRemote(t, rdb)
	type addition struct {
		key          string
		began, ended time.Time
	}
	var additions []addition
	check := func() {
		began := time.Now()
		expect.OK(t, b.Sync(ctx))
		loaded := loadFilter(t, rdb)
		for _, added := range additions {
			found := []bool{expect.Must(b.Test(added.key)), expect.Must(remote.Test(ctx, added.key)), loaded.Test(added.key)}
			if time.Since(added.began) < window && slices.Contains(found, false) ||
				began.Sub(added.ended) > window*13/10+5*time.Millisecond && slices.Contains(found, true) {
				t.Fatalf("a key of age %v tests %v", time.Since(added.began), found)
			}
		}
		if layers := b.Stats().Layers; layers > 5 {
			t.Fatalf("%d layers: more than one rotation a period", layers)
		}
	}
	for i := range 40 {
		if i == 30 {
			time.Sleep(2 * window)
			check()
		}
		added := addition{key: fmt.Sprint(i), began: time.Now()}
		expect.OK(t, errors.Join(a.Add(ctx, added.key), remote.Add(ctx, added.key+"r"), b.Add(ctx, added.key+"b"), a.Flush(ctx)))
		added.ended = time.Now()
		additions = append(additions, added)
		time.Sleep(window / 20)
		check()
	}
	waitUntil(t, "expired layers to go", func() bool { return len(listShardKeys(server)) <= 5 })
	expect.Error(t, a.Rebuild(ctx, newSource(nil)), bloomsync.ErrInvalid)
}

func TestWindow_SurvivesSaveAndLoad(t *testing.T) {
	_, rdb := startSerialServer(t)
	keys := expect.Named("key", 100)
	f := filtertest.NewFilter(keys, 1000, 0.001, bloomsync.Window(2*time.Second))
	expect.OK(t, bloomsync.Save(ctx, rdb, name, f))
	expect.OK(t, bloomsync.Save(ctx, rdb, name, f))
	s, loaded := openShared(t, rdb), loadFilter(t, rdb)
	if got, expected := s.Stats().EstimatedKeys, f.Stats().EstimatedKeys; got != expected {
		t.Errorf("saving twice returned %d keys, not %d", got, expected)
	}
	waitUntil(t, "the keys to expire", func() bool { return !loaded.Test(keys[0]) && !expect.Must(s.Test(keys[0])) })
	assertContainsAfterSync(t, s, addAndFlush(t, s, "later", 100))
}

func TestWindow_AcceptsKeysWithPeriodShorterThanCommit(t *testing.T) {
	t.Parallel()
	windowed := bloomsync.CreateIfMissing(1000, 1e-6, bloomsync.Window(100*time.Millisecond)) // a period is 26 ms
	type handle = bloomsync.Handle[string]
	for kind, opener := range map[string]func(*testing.T, *redis.Client) handle{
		"Shared":          func(t *testing.T, rdb *redis.Client) handle { return openShared(t, rdb, windowed) },
		"mirrored Shared": func(t *testing.T, rdb *redis.Client) handle { return openShared(t, rdb, windowed, bloomsync.Mirror()) },
		"Remote":          func(t *testing.T, rdb *redis.Client) handle { return openRemote(t, rdb, windowed) },
	} {
		t.Run(kind, func(t *testing.T) {
			server, _ := startParallelServer(t)
			proxy := server.Proxy()
			h := opener(t, proxy.Client())
			proxy.Slow(15 * time.Millisecond)
			t.Cleanup(proxy.Heal)
			for _, key := range expect.Named("key", 2) {
				inTime := newTimeoutContext(t, 2*time.Minute)
				expect.OK(t, errors.Join(h.Add(inTime, key), h.Flush(inTime)))
				// A claim is undecided if its layer expires before the reply has come, as on a busy machine.
				won, err := false, bloomsync.ErrUndecided
				for errors.Is(err, bloomsync.ErrUndecided) && inTime.Err() == nil {
					key += "+"
					won, err = h.AddIfNew(inTime, key)
				}
				if !won {
					t.Fatalf("%s is not new: %v", key, err)
				}
			}
			waitUntil(t, "the keys to go", func() bool { return !expect.Must(h.TestFresh(ctx, "key:1")) })
		})
	}
}

func TestWindow_IdleWriterDoesNotAddToEndedPeriod(t *testing.T) {
	_, rdb := startSerialServer(t)
	const window = 2 * time.Second
	idle := openRemote(t, rdb, bloomsync.CreateIfMissing(100_000, 0.01, bloomsync.Window(window)))
	expect.OK(t, idle.Add(ctx, "first"))
	time.Sleep(window * 14 / 10)
	expect.OK(t, idle.Add(ctx, "key"))
	expect.OK(t, checkRemoteContainsAll(idle, []string{"key"}))
}
