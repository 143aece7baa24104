package integration

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/bitmap"
	"github.com/bloomsync/bloomsync/group"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func TestContext_DeadlineEndsEveryCall(t *testing.T) {
	server, rdb := startParallelServer(t)
	// With no read timeout, a call that ignores its context never returns.
	rdb = redistest.NewClient(t, &redis.Options{Addr: rdb.Options().Addr, ReadTimeout: -1})
	remote, s := openRemote(t, rdb, create), openShared(t, rdb)
	seen, online := expect.Must(group.New[string](rdb, "seen", 100, 0.01)), expect.Must(bitmap.Open(ctx, rdb, "online:1", 100))
	f, keys := filtertest.NewFilter(nil, multiShardCapacity, 0.01), expect.Named("key", 100)
	var results [][]bool
	result := func() []bool {
		results = append(results, make([]bool, len(keys)))
		return results[len(results)-1]
	}
	calls := map[string]func(context.Context) error{
		"Save":                 func(ctx context.Context) error { return bloomsync.Save(ctx, rdb, name, f) },
		"Replace":              func(ctx context.Context) error { return bloomsync.Replace(ctx, rdb, "other", f) },
		"Delete":               func(ctx context.Context) error { return bloomsync.Delete(ctx, rdb, "other") },
		"Expire":               func(ctx context.Context) error { return bloomsync.Expire(ctx, rdb, name, 0) },
		"Remote.TestBatch":     func(ctx context.Context) error { return remote.TestBatch(ctx, keys, result()) },
		"Remote.AddIfNewBatch": func(ctx context.Context) error { return remote.AddIfNewBatch(ctx, keys, result()) },
		"Remote.Stats":         func(ctx context.Context) error { return expect.ErrorOf(remote.Stats(ctx)) },
		"Shared.AddIfNewBatch": func(ctx context.Context) error { return s.AddIfNewBatch(ctx, keys, result()) },
		"Shared.Sync":          s.Sync,
		"Shared.Rebuild":       func(ctx context.Context) error { return s.Rebuild(ctx, newSource(nil)) },
		"group.TestBatch":      func(ctx context.Context) error { return seen.TestBatch(ctx, "ann", keys, result()) },
		"group.AddIfNewBatch":  func(ctx context.Context) error { return seen.AddIfNewBatch(ctx, "ann", keys, result()) },
		"group.Delete":         func(ctx context.Context) error { return seen.Delete(ctx, "bob") },
		"bitmap.Set":           func(ctx context.Context) error { return errors.Join(online.Set(ctx, 1), online.Set(ctx, 1)) },
		"bitmap.Refresh":       online.Refresh,
		"bitmap.Save":          func(ctx context.Context) error { return bitmap.Save(ctx, rdb, "online:2", online.Bitmap()) },
	}
	for description := range newReadCalls(ctx, rdb) {
		calls[description] = func(ctx context.Context) error { return newReadCalls(ctx, rdb)[description]() }
	}
	server.Signal("STOP")
	for description, call := range calls {
		returned := make(chan error, 1)
		go func() { returned <- call(newTimeoutContext(t, 30*time.Millisecond)) }()
		select {
		case err := <-returned:
			if !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("%s returned %v", description, err)
			}
		case <-time.After(recoveryTimeout):
			server.Signal("CONT")
			t.Fatalf("%s ignores its context", description)
		}
	}
	before := fmt.Sprint(results)
	server.Signal("CONT")
	waitUntil(t, "the late replies", func() bool { return rdb.PoolStats().IdleConns == rdb.PoolStats().TotalConns })
	if fmt.Sprint(results) != before {
		t.Error("a late reply has written to a caller's slice")
	}
}

type spanKey struct{}

// contextValueHook counts the round trips that have a caller's value, and the others.
type contextValueHook struct{ with, without *atomic.Int64 }

func (contextValueHook) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (contextValueHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }

func (s contextValueHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		if ctx.Value(spanKey{}) != nil {
			s.with.Add(1)
		} else {
			s.without.Add(1)
		}
		return next(ctx, cmds)
	}
}

// A tracer keeps its span in the context, and would make every poll a child of it.
func TestContext_ValuesDoNotReachBackgroundWork(t *testing.T) {
	server, rdb := startParallelServer(t)
	spy, traced := contextValueHook{new(atomic.Int64), new(atomic.Int64)}, context.WithValue(ctx, spanKey{}, "start-up")
	rdb.AddHook(spy)
	var scans, tracedScans atomic.Int64
	s, err := bloomsync.OpenFrom(traced, rdb, name, func(ctx context.Context, _ func(string)) error {
		if scans.Add(1) > 1 && ctx.Value(spanKey{}) != nil {
			tracedScans.Add(1)
		}
		return nil
	}, bloomsync.CreateIfMissing(100, 0.01), noGrace, bloomsync.MaxStaleness(100*time.Millisecond))
	expect.OK(t, closeOnCleanup(t, s, err).AddBatch(traced, expect.Named("key", 1000)))
	during, before := spy.with.Load(), spy.without.Load()
	server.Do("flushall")
	waitUntil(t, "polls, a repair and a scan", func() bool { return spy.without.Load() > before+30 && scans.Load() > 1 })
	if after := spy.with.Load(); during == 0 || after != during || tracedScans.Load() > 0 {
		t.Errorf("%d round trips had the value during the calls, and %d round trips and %d scans after them", during, after-during, tracedScans.Load())
	}
}
