package bitmap_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/bitmap"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

var ctx = context.Background()

// severalChunks takes three chunks, the last of them short.
const severalChunks = 17_000_003

func TestRedisAgrees(t *testing.T) {
	server := redistest.Start(t)
	rdb, rng := server.Client(), rand.New(rand.NewPCG(2, 2))
	for _, size := range []uint64{1, 9, 365, uint64(expect.Scaled(severalChunks))} {
		server.Do("flushall")
		theirs, ours := randomIDs(rng, size, 300), randomIDs(rng, size, 300)
		ours = append(ours[:len(ours)/2:len(ours)/2], theirs[len(theirs)/2:]...)
		for _, id := range theirs {
			server.Do("setbit", "theirs", id, 1)
		}
		loaded, b := expect.Must(bitmap.Load(ctx, rdb, "theirs", size)), of(size, ours...)
		wantIDs(t, loaded, theirs)
		wantIDs(t, expect.Must(bitmap.Load(ctx, rdb, "theirs", 0)), theirs)
		wantIDs(t, expect.Must(bitmap.Load(ctx, rdb, "theirs", size+1000)), theirs)

		expect.OK(t, bitmap.Save(ctx, rdb, "ours", b))
		for _, id := range slices.Concat(ours, theirs) {
			if (rdb.GetBit(ctx, "ours", int64(id)).Val() == 1) != b.Get(id) {
				t.Fatalf("size %d: GETBIT %d differs", size, id)
			}
			// Redis 6.2 counts whole bytes only.
			if n := expect.Must(server.Do("bitcount", "ours", id/16, id/8).Uint64()); n != b.CountRange(id/16*8, id/8*8+8) {
				t.Fatalf("size %d: BITCOUNT to %d differs", size, id)
			}
		}
		server.Do("bitop", "and", "and", "ours", "theirs")
		server.Do("bitop", "or", "or", "ours", "theirs")
		server.Do("bitop", "xor", "andnot", "ours", "and")
		expect.OK(t, errors.Join(bitmap.Save(ctx, rdb, "theirs", b), bitmap.Replace(ctx, rdb, "ours", loaded)))
		for key, want := range map[string]*bitmap.Bitmap{"and": b.And(loaded), "or": b.Or(loaded), "andnot": b.AndNot(loaded), "theirs": b.Or(loaded), "ours": loaded} {
			wantIDs(t, expect.Must(bitmap.Load(ctx, rdb, key, size)), slices.Collect(want.All()))
		}
		if keys := server.Keys("bloomsync:*"); len(keys) > 0 {
			t.Errorf("uploads are left: %q", keys)
		}
	}
}

func TestAnyKeyWorksOnCluster(t *testing.T) {
	rdb := redistest.StartCluster(t, false).Client(false)
	for _, key := range []string{"plain", "{tag}:day", "a{}b{c}", "a}b", "{", "", "名前"} {
		expect.OK(t, errors.Join(bitmap.Replace(ctx, rdb, key, of(10, 1)), bitmap.Save(ctx, rdb, key, of(100, 70))))
		wantIDs(t, expect.Must(bitmap.Load(ctx, rdb, key, 0)), []uint64{1, 70})
	}
}

func TestSaveKeepsTheTTLAndReplaceRemovesIt(t *testing.T) {
	rdb := redistest.Start(t).Client()
	expect.OK(t, rdb.Set(ctx, "key", "\x80", time.Hour).Err())
	expect.OK(t, bitmap.Save(ctx, rdb, "key", of(10, 1)))
	kept := rdb.TTL(ctx, "key").Val()
	expect.OK(t, bitmap.Replace(ctx, rdb, "key", of(10, 1)))
	if removed := rdb.TTL(ctx, "key").Val(); kept < 59*time.Minute || removed != -1 {
		t.Errorf("the TTL was %v, and then %v", kept, removed)
	}
}

func TestFailuresAreErrorsAndLoseNothing(t *testing.T) {
	server := redistest.Start(t)
	rdb := server.Client()
	expect.Error(t, expect.ErrorOf(bitmap.Load(ctx, rdb, "key", 10)), bloomsync.ErrNotFound)
	server.Do("rpush", "list", "x")
	expect.Error(t, expect.ErrorOf(bitmap.Load(ctx, rdb, "list", 10)), bloomsync.ErrMismatch)
	expect.Error(t, bitmap.Replace(ctx, rdb, "list", of(10)), bloomsync.ErrMismatch)
	server.Do("setbit", "key", 100, 1)
	for _, size := range []uint64{10, 100} {
		expect.Error(t, expect.ErrorOf(bitmap.Load(ctx, rdb, "key", size)), bloomsync.ErrTooLarge)
	}

	evicting := server.Client()
	redistest.Before(t, evicting, redistest.Named("setrange").Nth(2), func() { server.Do("del", server.Keys("bloomsync:*")[0]) })
	large := of(severalChunks, 0, severalChunks-1)
	if bitmap.Replace(ctx, evicting, "key", large) == nil {
		t.Error("an upload that was evicted took effect")
	}
	wantIDs(t, expect.Must(bitmap.Load(ctx, rdb, "key", 0)), []uint64{100})

	expect.OK(t, bitmap.Replace(ctx, rdb, "key", large))
	redistest.Before(t, evicting, redistest.Named("getrange").Nth(2), func() { server.Do("del", "key") })
	expect.Error(t, expect.ErrorOf(bitmap.Load(ctx, evicting, "key", 0)), bloomsync.ErrCorrupt)
	if keys := server.Keys("*"); !slices.Equal(keys, []string{"list"}) {
		t.Errorf("the keys are %q", keys)
	}
}

// Redis 7.2.1 turns the Lua number 1e8 into "1e+8", which SETRANGE refuses.
func TestALengthOfOneMoreThanARoundNumber(t *testing.T) {
	expect.SkipIfShort(t, "it transfers 100 MB")
	rdb := redistest.Start(t).Client()
	expect.OK(t, bitmap.Replace(ctx, rdb, "key", of(800_000_001, 800_000_000)))
	if rdb.GetBit(ctx, "key", 800_000_000).Val() != 1 {
		t.Error("the last ID is not set")
	}
}

func TestWriteThrough(t *testing.T) {
	server := redistest.Start(t)
	rdb := server.Client()
	m := expect.Must(bitmap.Open(ctx, rdb, "online", 100))
	expect.Error(t, m.Set(ctx, 100), bloomsync.ErrTooLarge)
	var wg sync.WaitGroup
	for worker := range 4 {
		wg.Go(func() {
			for i := range 300 {
				write := []func(context.Context, uint64) error{m.Set, m.Clear}[(worker+i/7)%2]
				err := write(ctx, uint64(i%7))
				if worker == 0 && i%20 == 0 {
					err = errors.Join(err, m.Refresh(ctx))
				}
				if err != nil {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
	expect.OK(t, m.Set(ctx, 99))
	wantIDs(t, expect.Must(bitmap.Load(ctx, rdb, "online", 100)), slices.Collect(m.Bitmap().All()))

	server.Do("setbit", "online", 50, 1)
	before := m.Get(50)
	if expect.OK(t, m.Refresh(ctx)); before || !m.Get(50) {
		t.Error("another client's write must arrive with Refresh")
	}
	if server.Kill(); m.Clear(ctx, 50) == nil || !m.Get(50) {
		t.Error("a failed write changed the copy")
	}
}
