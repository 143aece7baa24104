package integration

import (
	"bytes"
	"errors"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func newFullFilter(prefix string, capacity int) (*bloomsync.Filter[string], []string) {
	keys := expect.Named(prefix, capacity)
	return filtertest.NewFilter(keys, uint64(capacity), 0.01), keys
}

func TestSave_FullFiltersBecomeLayersUpToTwiceTheRate(t *testing.T) {
	_, rdb := startParallelServer(t)
	const capacity = 100_000
	first, firstKeys := newFullFilter("first", capacity)
	second, secondKeys := newFullFilter("second", capacity)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, first))
	replica := openShared(t, rdb)
	for range 3 {
		expect.OK(t, bloomsync.Save(ctx, rdb, name, second))
		expect.OK(t, bloomsync.Save(ctx, rdb, name, first))
	}
	assertContainsAfterSync(t, replica, firstKeys, secondKeys)
	stored := loadFilter(t, rdb)
	filtertest.AssertFalsePositiveRate(t, stored, 0.02)
	if layerCount := stored.Stats().Layers; layerCount != 2 {
		t.Errorf("%d layers, expected 2", layerCount)
	}

	third, _ := newFullFilter("third", capacity)
	expect.Error(t, bloomsync.Save(ctx, rdb, name, third), bloomsync.ErrTooLarge)
	if !bytes.Equal(expect.Must(stored.MarshalBinary()), expect.Must(loadFilter(t, rdb).MarshalBinary())) {
		t.Error("a refused Save changed the filter")
	}
}

func TestSave_CountsKeysThatAreOnlyInTheLog(t *testing.T) {
	_, rdb := startParallelServer(t)
	const capacity = 400_000 // only the first of its shards is counted
	logged := addAndFlush(t, openShared(t, rdb, bloomsync.CreateIfMissing(capacity, 0.01)), "logged", capacity)
	saved, savedKeys := newFullFilter("saved", capacity)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, saved))
	stored := loadFilter(t, rdb)
	filtertest.AssertContainsAll(t, stored, logged, savedKeys)
	filtertest.AssertFalsePositiveRate(t, stored, 0.02)
}

func TestSave_WritesDuringUploadDoNotOverfillLayer(t *testing.T) {
	t.Parallel()
	const capacity = 50_000
	for kind, write := range map[string]func(*testing.T, *redis.Client, []string) error{
		"Save": func(_ *testing.T, rdb *redis.Client, keys []string) error {
			return bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(keys, capacity, 0.01))
		},
		"Add": func(t *testing.T, rdb *redis.Client, keys []string) error {
			s := openShared(t, rdb)
			return errors.Join(s.AddBatch(ctx, keys), s.Flush(ctx))
		},
	} {
		for stage, match := range map[string]redistest.Match{"reservation": isCommit.Nth(1), "upload": isShardMerge} {
			t.Run(kind+" before "+stage, func(t *testing.T) {
				server, rdb := startParallelServer(t)
				expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, capacity, 0.01)))
				saved, savedKeys := newFullFilter("saved", capacity)
				saver := server.Client()
				paused := pauseAt(t, saver, match)
				waitForSave := runInBackground(func() error { return bloomsync.Save(ctx, saver, name, saved) })
				paused.await(t)

				racer, racingKeys := server.Client(), expect.Named("racing", capacity)
				if kind == "Save" { // it waits for the first, so that one goes on once it has asked twice
					redistest.Before(t, racer, isScript("bloomsync:{f}:lease:", 1, 0).Nth(2), paused.release)
				}
				expect.OK(t, write(t, racer, racingKeys))
				paused.release()
				expect.OK(t, waitForSave())
				stored := loadFilter(t, rdb)
				filtertest.AssertContainsAll(t, stored, savedKeys, racingKeys)
				filtertest.AssertFalsePositiveRate(t, stored, 0.02)
			})
		}
	}
}
