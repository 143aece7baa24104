package integration

import (
	"bufio"
	"context"
	"errors"
	"iter"
	"slices"
	"strings"
	"testing"
	"time"
	"uuid"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/group"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func checkArrayKeys[K uuid.UUID | [20]byte | [32]byte](t *testing.T, rate float64) {
	server := redistest.Start(t)
	rdb, found := server.Client(), make([]bool, 1)
	arrays, texts := filtertest.NewArrayKeys[K](600)

	// The first keys wait as bytes, since the filter's seed is not known yet.
	proxy := server.Proxy()
	remote := expect.Must(bloomsync.OpenRemote[K](ctx, rdb, name, bloomsync.CreateIfMissing(1000, rate, bloomsync.Seed(7))))
	proxy.Cut()
	s := expect.Must(bloomsync.Open[K](newTimeoutContext(t, 100*time.Millisecond), proxy.Client(), name, bloomsync.AllowOffline()))
	expect.OK(t, errors.Join(s.Add(ctx, arrays[0]), s.AddBatch(ctx, arrays[1:100])))
	proxy.Heal()
	guard := bloomsync.NewGuard(s, func(_ context.Context, key K) (K, error) { return key, nil })
	expect.OK(t, errors.Join(s.Flush(ctx), s.Sync(ctx), guard.Insert(ctx, arrays[100], succeed), expect.ErrorOf(s.AddIfNew(ctx, arrays[101])),
		expect.ErrorOf(s.Once(ctx, arrays[102], succeed)), expect.ErrorOf(remote.Once(ctx, arrays[103], succeed)),
		remote.Add(ctx, arrays[104]), remote.AddAll(ctx, slices.Values(arrays[105:])), s.Sync(ctx)))
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), texts)
	if expect.Must(guard.Get(ctx, arrays[7])) != arrays[7] || !expect.Must(remote.Test(ctx, arrays[0])) || testing.AllocsPerRun(1000, func() { found[0], _ = s.Test(arrays[599]) }) > 0 || !found[0] {
		t.Errorf("%T: a key is absent", arrays[0])
	}
	expect.OK(t, s.Rebuild(ctx, func(_ context.Context, add func(K)) error { add(arrays[9]); return nil }, noGrace))
	if rebuilt := loadFilter(t, rdb); !rebuilt.Test(texts[9]) || rebuilt.Test(texts[8]) {
		t.Errorf("%T: the rebuilt filter has other keys", arrays[0])
	}
	g := expect.Must(group.New[K](rdb, "seen", 1000, rate))
	expect.OK(t, errors.Join(g.Add(ctx, "ann", arrays[0]), g.AddAll(ctx, "ann", slices.Values(arrays[1:])), s.Close(ctx), remote.Close(ctx)))
	filtertest.AssertContainsAll(t, expect.Must(expect.Must(group.New[string](rdb, "seen", 1000, rate)).Filter(ctx, "ann")), texts)
}

func TestKeys_ArrayEqualsItsBytesOnEveryHandle(t *testing.T) {
	for _, rate := range []float64{0.001, 1e-9} {
		checkArrayKeys[uuid.UUID](t, rate)
		checkArrayKeys[[20]byte](t, rate)
		checkArrayKeys[[32]byte](t, rate)
	}
}

// iterateLines yields each key in the same buffer.
func iterateLines(keys []string) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for lines := bufio.NewScanner(strings.NewReader(strings.Join(keys, "\n"))); lines.Scan() && yield(lines.Bytes()); {
		}
	}
}

func TestKeys_AddAllAcceptsIterators(t *testing.T) {
	_, rdb := startParallelServer(t)
	keys := expect.Named("key", 70_001)
	f := expect.Must(bloomsync.New[[]byte](100, 1e-6))
	f.AddAll(iterateLines(keys))
	expect.OK(t, bloomsync.Save(ctx, rdb, name, f))
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), keys)

	s := expect.Must(bloomsync.Open[[]byte](ctx, rdb, name))
	expect.OK(t, errors.Join(s.AddAll(ctx, iterateLines(expect.Named("shared", 3000))), s.Flush(ctx)))
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), expect.Named("shared", 3000))
	endless := func(yield func([]byte) bool) {
		for yield([]byte("again")) {
		}
	}
	expect.Error(t, s.AddAll(newTimeoutContext(t, 10*time.Millisecond), endless), context.DeadlineExceeded)
	expect.OK(t, s.Close(ctx))
	expect.Error(t, s.AddAll(ctx, endless), bloomsync.ErrClosed)
}
