package integration

import (
	"bytes"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

type lockedBuffer struct {
	mu sync.Mutex
	bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.Buffer.Write(p)
}

func (b *lockedBuffer) has(text string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.Contains(b.String(), text)
}

func TestAllowOffline_FailsOpenAndQueuesKeys(t *testing.T) {
	server, rdb := startParallelServer(t)
	before := expect.Named("before", 100)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(before, 1000, 1e-9, bloomsync.Seed(9))))
	proxy := server.Proxy()
	proxy.Cut()
	if _, err := bloomsync.Open[string](ctx, proxy.Client(), name); err == nil {
		t.Fatal("Open succeeded without Redis")
	}
	s := expect.Must(bloomsync.Open[[]byte](ctx, proxy.Client(), name, bloomsync.AllowOffline(), create))
	key := []byte("queued")
	expect.OK(t, s.Add(ctx, key))
	clear(key)
	if found, err := s.Test([]byte("any")); !found {
		t.Errorf("Test returned false, %v", err)
	} else {
		expect.Error(t, err, bloomsync.ErrStale)
	}
	proxy.Heal()
	expect.OK(t, s.Close(newTimeoutContext(t, recoveryTimeout)))
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), before, []string{"queued"})
}

func TestMaxStaleness_FailsOpenAndIsReported(t *testing.T) {
	server, _ := startSerialServer(t)
	proxy := server.Proxy()
	var log lockedBuffer
	events := make(chan bloomsync.EventKind, 1000)
	bounded := openShared(t, proxy.Client(), create, bloomsync.MaxStaleness(time.Second), bloomsync.Logger(slog.New(slog.NewTextHandler(&log, nil))),
		bloomsync.OnEvent(func(e bloomsync.Event) { events <- e.Kind }))
	unbounded := openShared(t, proxy.Client(), bloomsync.MaxStaleness(0))
	keys := addAndFlush(t, bounded, "key", 10)
	proxy.Mute()
	waitUntil(t, "staleness", func() bool { return bounded.Status().Doubt != nil })

	found := make([]bool, 2)
	if expect.Error(t, bounded.TestBatch([]string{keys[0], "absent"}, found), bloomsync.ErrStale); !found[1] {
		t.Error("a stale replica returned false for an absent key, expected true")
	}
	if !expect.Must(bounded.Test(keys[0])) || expect.Must(unbounded.Test("absent")) {
		t.Error("expected true for a stored key, and false for an absent key with MaxStaleness(0)")
	}
	expect.Error(t, expect.ErrorOf(bounded.Filter()), bloomsync.ErrStale)
	waitUntil(t, "an error", func() bool { return bounded.Status().LastError != nil })
	if s := bounded.Status(); s.Connected || s.Lag < time.Second || s.Errors == 0 {
		t.Errorf("%+v", s)
	}
	proxy.Heal()
	waitUntil(t, "recovery", func() bool { return bounded.Status().Doubt == nil })
	expect.OK(t, bounded.Close(ctx))
	waitUntil(t, "the log", func() bool { return log.has(`level=WARN msg="bloomsync: stale" filter=f`) })
	var seen []bloomsync.EventKind
	waitUntil(t, "the events", func() bool {
		for len(events) > 0 {
			seen = append(seen, <-events)
		}
		stale := slices.Index(seen, bloomsync.EventStale)
		return stale > 0 && seen[0] == bloomsync.EventLive && slices.Contains(seen[stale:], bloomsync.EventLive) && slices.Contains(seen, bloomsync.EventError)
	})
}

func TestMaxStaleness_SlowLoadEndsLive(t *testing.T) {
	server, rdb := startSerialServer(t)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, 100, 0.01)))
	slow := server.Client()
	redistest.Before(t, slow, isShardRead.Nth(1), func() { time.Sleep(4 * time.Second) })
	expect.OK(t, openShared(t, slow, bloomsync.MaxStaleness(3*time.Second)).Status().Doubt)
}
