package integration

import (
	"context"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func TestClose_FlushesWithCancelledContext(t *testing.T) {
	server, rdb := startParallelServer(t)
	ended, cancel := context.WithCancel(ctx)
	cancel()
	s, keys := openShared(t, rdb, create), expect.Named("key", expect.Scaled(200_000))
	expect.OK(t, s.AddBatch(ctx, keys))
	expect.OK(t, s.Close(ended))
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), keys)

	proxy := server.Proxy()
	s = openShared(t, proxy.Client())
	proxy.Cut()
	expect.OK(t, s.Add(ctx, "unsent"))
	expect.Error(t, s.Close(ended), bloomsync.ErrStale)
}

func TestClose_ReportsUnsentKeysAndLeaksNoGoroutines(t *testing.T) {
	server := redistest.Start(t)
	proxy := server.Proxy()
	rdb := proxy.Client()
	expect.OK(t, rdb.Ping(ctx).Err())
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent(), goleak.IgnoreAnyFunction("github.com/bloomsync/bloomsync/internal/redistest.(*Proxy).relay"))

	s := openShared(t, rdb, create, bloomsync.OnEvent(func(bloomsync.Event) {}))
	keys := expect.Named("key", 100_000)
	expect.OK(t, s.AddBatch(ctx, keys))
	expect.OK(t, s.Close(ctx))
	expect.OK(t, s.Close(ctx))
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), keys)
	expect.Error(t, s.Add(ctx, "key"), bloomsync.ErrClosed)
	expect.Error(t, s.Flush(ctx), bloomsync.ErrClosed)
	expect.Error(t, s.Sync(ctx), bloomsync.ErrClosed)
	expect.Error(t, expect.ErrorOf(s.Test("key")), bloomsync.ErrClosed)

	s = openShared(t, rdb)
	proxy.Cut()
	expect.OK(t, s.AddBatch(ctx, keys[:3]))
	if err := s.Close(ctx); err == nil || !strings.Contains(err.Error(), "3 keys unsent") {
		t.Errorf("Close returned %v", err)
	}
}

func TestClose_DuringAddIfNew(t *testing.T) {
	server, rdb := startSerialServer(t)
	slow := server.Client()
	before := goleak.IgnoreCurrent()
	s, closed := openShared(t, slow, create), make(chan struct{})
	addAndFlush(t, s, "loads the scripts", 1)
	answered := make(chan struct{})
	redistest.Intercept(t, slow, isAppend.Nth(1), func(send func() error) error {
		defer close(answered)
		err := send()
		<-closed
		return err
	})
	claim := runInBackground(func() error { return expect.ErrorOf(s.AddIfNew(ctx, "key")) })
	waitUntil(t, "the append", func() bool { return loadFilter(t, rdb).Test("key") })
	expect.Error(t, s.Close(newTimeoutContext(t, 50*time.Millisecond)), context.DeadlineExceeded)
	close(closed)
	expect.Error(t, claim(), bloomsync.ErrClosed)
	// The late reply must neither reopen the replica nor complete the claim a second time.
	<-answered
	goleak.VerifyNone(t, before)
	if status := s.Status(); !status.Closed || status.Connected {
		t.Errorf("%+v", status)
	}
	expect.Error(t, expect.ErrorOf(s.Test("key")), bloomsync.ErrClosed)
}

func TestClose_AfterFlushAllRepairsOrReturnsError(t *testing.T) {
	server, rdb := startParallelServer(t)
	s := openShared(t, rdb, create)
	keys := addAndFlush(t, s, "key", 1000)
	server.Do("flushall")
	expect.OK(t, s.Close(ctx))
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), keys)

	s = openShared(t, rdb)
	server.Do("flushall")
	server.Configure("maxmemory", 1)
	expect.Error(t, s.Close(ctx), bloomsync.ErrStale)
}

func TestClose_RestoresKeysAfterRollback(t *testing.T) {
	server, rdb := startParallelServer(t)
	s := openShared(t, rdb, create)
	undo := prepareRollback(server, metaKey, logKey)
	keys := addAndFlush(t, s, "key", 10)
	undo()
	expect.OK(t, s.Close(newTimeoutContext(t, time.Minute)))
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), keys)
}
