package integration

import (
	"context"
	"errors"
	"iter"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// fullHandle is the calls that Shared and Remote have in common.
type fullHandle interface {
	bloomsync.Handle[string]
	AddBatch(context.Context, []string) error
	AddAll(context.Context, iter.Seq[string]) error
	AddIfNewBatch(context.Context, []string, []bool) error
	TestFreshBatch(context.Context, []string, []bool) error
	Sync(context.Context) error
}

func forEachHandle(t *testing.T, create createOption, test func(t *testing.T, server *redistest.Server, open func() fullHandle)) {
	t.Parallel()
	for kind, open := range map[string]func(*testing.T, *redis.Client) fullHandle{
		"Shared": func(t *testing.T, rdb *redis.Client) fullHandle { return openShared(t, rdb, create) },
		"mirrored Shared": func(t *testing.T, rdb *redis.Client) fullHandle {
			return openShared(t, rdb, create, bloomsync.Mirror())
		},
		"Remote": func(t *testing.T, rdb *redis.Client) fullHandle { return openRemote(t, rdb, create) },
	} {
		t.Run(kind, func(t *testing.T) {
			server, rdb := startParallelServer(t)
			test(t, server, func() fullHandle { return open(t, rdb) })
		})
	}
}

type createOption interface {
	bloomsync.OpenOption
	bloomsync.RemoteOption
}

func getStats(h fullHandle) bloomsync.Stats {
	if s, isShared := h.(*shared); isShared {
		return s.Stats()
	}
	stats, _ := h.(*bloomsync.Remote[string]).Stats(ctx)
	return stats
}

func TestHandle_SameResultsOpenAndClosed(t *testing.T) {
	succeed := func(context.Context) error { return nil }
	calls := []struct {
		name               string
		call               func(h fullHandle, key string) (bool, error)
		ifOpen, afterClose bool
	}{
		{"Add", func(h fullHandle, key string) (bool, error) { return false, h.Add(ctx, key) }, false, false},
		{"AddBatch", func(h fullHandle, key string) (bool, error) { return false, h.AddBatch(ctx, []string{key}) }, false, false},
		{"empty AddBatch", func(h fullHandle, _ string) (bool, error) { return false, h.AddBatch(ctx, nil) }, false, false},
		{"AddAll", func(h fullHandle, key string) (bool, error) {
			return false, h.AddAll(ctx, slices.Values([]string{key}))
		}, false, false},
		{"AddIfNew", func(h fullHandle, key string) (bool, error) { return h.AddIfNew(ctx, key) }, true, false},
		{"AddIfNew of a present key", func(h fullHandle, _ string) (bool, error) { return h.AddIfNew(ctx, "present") }, false, false},
		{"AddIfNewBatch", func(h fullHandle, key string) (bool, error) {
			added := []bool{true}
			err := h.AddIfNewBatch(ctx, []string{key}, added)
			return added[0], err
		}, true, false},
		{"empty AddIfNewBatch", func(h fullHandle, _ string) (bool, error) { return false, h.AddIfNewBatch(ctx, nil, nil) }, false, false},
		{"TestFresh", func(h fullHandle, key string) (bool, error) { return h.TestFresh(ctx, key) }, false, true},
		{"TestFresh of a present key", func(h fullHandle, _ string) (bool, error) { return h.TestFresh(ctx, "present") }, true, true},
		{"TestFreshBatch", func(h fullHandle, key string) (bool, error) {
			found := []bool{false}
			err := h.TestFreshBatch(ctx, []string{key}, found)
			return found[0], err
		}, false, true},
		{"empty TestFreshBatch", func(h fullHandle, _ string) (bool, error) { return false, h.TestFreshBatch(ctx, nil, nil) }, false, false},
		{"Once", func(h fullHandle, key string) (bool, error) { return h.Once(ctx, key, succeed) }, true, false},
		{"Once of a present key", func(h fullHandle, _ string) (bool, error) { return h.Once(ctx, "present", succeed) }, false, false},
		{"Flush", func(h fullHandle, _ string) (bool, error) { return false, h.Flush(ctx) }, false, false},
		{"Sync", func(h fullHandle, _ string) (bool, error) { return false, h.Sync(ctx) }, false, false},
	}
	forEachHandle(t, bloomsync.CreateIfMissing(1000, 1e-9), func(t *testing.T, _ *redistest.Server, open func() fullHandle) {
		h := open()
		expect.OK(t, errors.Join(h.Add(ctx, "present"), h.Flush(ctx)))
		for _, c := range calls {
			if result, err := c.call(h, c.name); result != c.ifOpen || err != nil {
				t.Errorf("%s: %v, %v; expected %v, nil", c.name, result, err, c.ifOpen)
			}
		}
		if stats := getStats(h); stats.FalsePositiveRate > 1e-9 || stats.TargetRate != 1e-9 {
			t.Errorf("Stats: %+v", stats)
		}
		expect.OK(t, h.Close(ctx))
		for _, c := range calls {
			if result, err := c.call(h, "closed "+c.name); result != c.afterClose || !errors.Is(err, bloomsync.ErrClosed) {
				t.Errorf("%s after Close: %v, %v; expected %v, ErrClosed", c.name, result, err, c.afterClose)
			}
		}
		if stats := getStats(h); stats != (bloomsync.Stats{FalsePositiveRate: 1}) {
			t.Errorf("Stats after Close: %+v", stats)
		}
		expect.OK(t, h.Close(ctx))
	})
}

func TestHandle_CloseCancelsOnce(t *testing.T) {
	forEachHandle(t, create, func(t *testing.T, _ *redistest.Server, open func() fullHandle) {
		h := open()
		_, err := h.Once(newTimeoutContext(t, recoveryTimeout), "key", func(ctx context.Context) error {
			expect.OK(t, h.Close(ctx))
			<-ctx.Done()
			return context.Cause(ctx)
		})
		expect.Error(t, err, bloomsync.ErrClosed)
	})
}

func TestHandle_LowerCaseSeedConvertsKeys(t *testing.T) {
	forEachHandle(t, bloomsync.CreateIfMissing(1000, 1e-9, bloomsync.Seed(bloomsync.LowerCaseSeed)), func(t *testing.T, server *redistest.Server, open func() fullHandle) {
		first, second := open(), open()
		expect.OK(t, errors.Join(first.Add(ctx, "Evil.Example"), first.Flush(ctx)))
		if !expect.Must(second.TestFresh(ctx, "EVIL.example")) || expect.Must(second.AddIfNew(ctx, "evil.EXAMPLE")) || !loadFilter(t, server.Client()).Test("evil.example") {
			t.Error("a key in another case is absent")
		}
		expect.Must(first.Once(ctx, "Job", func(context.Context) error {
			ran, err := second.Once(newTimeoutContext(t, 200*time.Millisecond), "JOB", func(context.Context) error { return nil })
			if ran || !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("Once of the same key in another case: ran=%v, err=%v; expected it to wait", ran, err)
			}
			return nil
		}))
	})
}

func TestHandle_EstimatedKeysWithinTenPercentAtAnyCount(t *testing.T) {
	forEachHandle(t, bloomsync.CreateIfMissing(10_000_000, 0.01), func(t *testing.T, _ *redistest.Server, open func() fullHandle) {
		h := open()
		for _, keyCount := range []int{1, 10, 1000} {
			expect.OK(t, errors.Join(h.AddBatch(ctx, expect.Named("key", keyCount)), h.Flush(ctx)))
			if estimate := getStats(h).EstimatedKeys; math.Abs(float64(estimate)/float64(keyCount)-1) > 0.1 {
				t.Errorf("EstimatedKeys=%d, expected about %d", estimate, keyCount)
			}
		}
	})
}

func TestHandle_RefusedAddIfNewIsWithdrawn(t *testing.T) {
	forEachHandle(t, bloomsync.CreateIfMissing(1000, 1e-9), func(t *testing.T, server *redistest.Server, open func() fullHandle) {
		h := open()
		expect.Must(h.AddIfNew(ctx, "first"))
		server.Configure("maxmemory", 1)
		var withdrawn []string
		for _, key := range expect.Named("key", 5) {
			won, err := h.AddIfNew(newTimeoutContext(t, 200*time.Millisecond), key)
			if won || err == nil {
				t.Fatalf("AddIfNew under maxmemory: %v, %v", won, err)
			}
			if !errors.Is(err, bloomsync.ErrUndecided) { // which it is if its timeout comes during a round trip
				withdrawn = append(withdrawn, key)
			}
		}
		server.Configure("maxmemory", 0)
		expect.OK(t, h.Flush(ctx))
		if len(withdrawn) == 0 {
			t.Fatal("every refusal was reported as ErrUndecided")
		}
		for _, key := range withdrawn {
			if !expect.Must(h.AddIfNew(ctx, key)) {
				t.Errorf("%s was stored with no winner", key)
			}
		}
	})
}

func TestCreateIfMissing_HigherStoredRateIsMismatch(t *testing.T) {
	_, rdb := startParallelServer(t)
	openRemote(t, rdb, bloomsync.CreateIfMissing(1000, 1e-3))
	stricter := bloomsync.CreateIfMissing(1000, 1e-9)
	for _, err := range []error{
		expect.ErrorOf(bloomsync.Open[string](ctx, rdb, name, stricter)),
		expect.ErrorOf(bloomsync.Open[string](ctx, rdb, name, stricter, bloomsync.AllowOffline())),
		expect.ErrorOf(bloomsync.OpenRemote[string](ctx, rdb, name, stricter)),
	} {
		expect.Error(t, err, bloomsync.ErrMismatch)
		if !strings.Contains(err.Error(), "0.001") || !strings.Contains(err.Error(), "1e-09") {
			t.Errorf("the error does not name both rates: %v", err)
		}
	}
	openShared(t, rdb, bloomsync.CreateIfMissing(5000, 1e-3))
	openShared(t, rdb, bloomsync.CreateIfMissing(1000, 0.01))
}
