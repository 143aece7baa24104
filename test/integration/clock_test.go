package integration

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
)

// clockSkewHook adds an error to the server's answers to TIME, which no script asks.
type clockSkewHook struct {
	by atomic.Int64
}

func (c *clockSkewHook) of(rdb *redis.Client) *redis.Client {
	rdb.AddHook(c)
	return rdb
}

func (*clockSkewHook) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (*clockSkewHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }

func (c *clockSkewHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		err := next(ctx, cmds)
		for _, cmd := range cmds {
			if clock, is := cmd.(*redis.TimeCmd); is {
				clock.SetVal(clock.Val().Add(time.Duration(c.by.Load())))
			}
		}
		return err
	}
}

func TestClockSkew_DoesNotAffectOrdering(t *testing.T) {
	server, _ := startParallelServer(t)
	var clock clockSkewHook
	rdb, proxy := clock.of(server.Client()), server.Proxy()
	s := openShared(t, clock.of(proxy.Client()), bloomsync.CreateIfMissing(1000, 0.01))
	expect.OK(t, s.Rebuild(ctx, newSource(nil), noGrace))
	clock.by.Store(int64(-10 * time.Minute))

	restoreOn := backUpKeys(server)
	grown := addAndFlush(t, s, "in new layers", 5000)
	restoreOn(server)
	waitForConvergence(t, rdb, grown, s)

	proxy.Cut()
	kept := expect.Named("kept", 100)
	expect.OK(t, bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(kept, 1000, 0.01)))
	proxy.Heal()
	assertAbsentAfterSync(t, s, grown)
	filtertest.AssertContainsNone(t, loadFilter(t, rdb), grown)

	proxy.Cut()
	expect.OK(t, bloomsync.Delete(ctx, rdb, name))
	proxy.Heal()
	expect.Error(t, s.Sync(ctx), bloomsync.ErrNotFound)
	expect.Error(t, getLoadError(rdb), bloomsync.ErrNotFound)
}

func TestClockSkew_WindowSurvivesForwardJump(t *testing.T) {
	server, _ := startParallelServer(t)
	var clock clockSkewHook
	windowed := bloomsync.CreateIfMissing(10_000, 0.01, bloomsync.Window(10*time.Minute))
	reader, writer := openShared(t, clock.of(server.Client()), windowed), openShared(t, server.Client())
	before := addAndFlush(t, writer, "before", 100)

	clock.by.Store(int64(2 * time.Hour))
	time.Sleep(1100 * time.Millisecond) // the reader's next exchange asks the time
	during := addAndFlush(t, reader, "during", 100)
	assertContainsAfterSync(t, reader, before, during)
	clock.by.Store(0)
	after := addAndFlush(t, writer, "after", 100)
	assertContainsAfterSync(t, reader, before, during, after)
	filtertest.AssertContainsAll(t, loadFilter(t, server.Admin), before, during, after)
}

func TestClockSkew_ExcessiveLeaseTTLIsReduced(t *testing.T) {
	server, rdb := startParallelServer(t)
	const lease = "bloomsync:{f}:lease:rebuild"
	s := openShared(t, rdb, create)
	server.Do("set", lease, "a dead process", "ex", 7200)
	expect.Error(t, s.Rebuild(ctx, newSource(nil), noGrace), bloomsync.ErrBusy)
	if left := expect.Must(rdb.TTL(ctx, lease).Result()); left > 10*time.Second {
		t.Errorf("the lease lasts another %v", left)
	}
}
