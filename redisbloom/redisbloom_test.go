package redisbloom

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/goleak"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

var recordings = []string{"default-grown", "empty", "expansion4", "nonscaling"}

// intercepted returns a client of the same server whose commands can be staged.
func (s *server) intercepted(match redistest.Match, around func(send func() error) error) *redis.Client {
	options := *s.client.Options()
	client := redistest.NewClient(s.t, &redis.Options{Addr: options.Addr, Username: options.Username, Password: options.Password, DB: options.DB})
	redistest.Intercept(s.t, client, match, around)
	if s.replay != nil {
		client.AddHook(s.replay)
	}
	return client
}

func (s *server) open(client *redis.Client, opts ...Option) *Filter[string] {
	f, err := Open[string](ctx, client, s.key, opts...)
	expect.OK(s.t, err)
	s.t.Cleanup(f.Close)
	return f
}

func answers(t *testing.T, f *Filter[string], keys []string) []bool {
	found := make([]bool, len(keys))
	expect.OK(t, f.TestBatch(keys, found))
	return found
}

func wantRecordedAnswers(t *testing.T, f *Filter[string], r recording) {
	t.Helper()
	for i, found := range answers(t, f, items(0, r.Probed)) {
		if found != (i < r.Added || slices.Contains(r.FalsePositives, i)) {
			t.Fatalf("item %d tests %v, unlike BF.EXISTS", i, found)
		}
	}
}

func TestAnswersAreThoseOfBFExists(t *testing.T) {
	for _, name := range recordings {
		s, r := startServer(t), record(name)
		s.install(r)
		f := s.open(s.client)
		wantRecordedAnswers(t, f, r)
		if n := testing.AllocsPerRun(100, func() { expect.Must(f.Test("key")) }); n != 0 {
			t.Errorf("%v allocations", n)
		}
	}
}

func TestADumpInManyChunks(t *testing.T) {
	s := startServer(t)
	if s.replay != nil {
		r := record("expansion4")
		s.install(r)
		s.replay.chunk = 13
		wantRecordedAnswers(t, s.open(s.client), r)
		return
	}
	expect.OK(t, s.client.BFReserve(ctx, s.key, 0.01, 30e6).Err()) // 41 MB
	writer, keys := s.open(s.client), items(0, 40_000)
	expect.OK(t, writer.AddBatch(ctx, keys[:20_000]))
	for _, f := range []*Filter[string]{writer, s.open(s.client)} {
		if found := answers(t, f, keys); slices.Index(found, false) != 20_000 || expect.CountTrue(found) != 20_000 {
			t.Errorf("%d keys are present", expect.CountTrue(found))
		}
	}
}

func TestAFilterThatChangesDuringTheDump(t *testing.T) {
	grown := record("default-grown")
	for _, after := range []recording{grown, record("expansion4"), record("empty")} {
		for nth := range int64(3) {
			s := startServer(t)
			s.install(grown.firstLinks(2))
			client := s.intercepted(redistest.Named("bf.scandump").Nth(2+nth), func(send func() error) error {
				s.install(after)
				return send()
			})
			wantRecordedAnswers(t, s.open(client), after)
		}
	}
}

func TestWritesGoThroughAndFollowGrowth(t *testing.T) {
	s, r := startServer(t), record("default-grown")
	s.install(r.firstLinks(1))
	s.onAdd(r.Added, r)
	f := s.open(s.client)
	expect.OK(t, f.AddBatch(ctx, items(0, r.Added)))
	wantRecordedAnswers(t, f, r)

	s.onAdd(1, r)
	if expect.OK(t, f.Add(ctx, "one more")); !expect.Must(f.Test("one more")) {
		t.Error("an added key is absent")
	}
}

func TestAFullFilterKeepsWhatItTook(t *testing.T) {
	s, r := startServer(t), record("nonscaling")
	s.install(r)
	s.onAdd(500, r)
	f, keys := s.open(s.client), items(r.Added, r.Added+900)
	expect.Error(t, f.AddBatch(ctx, keys), ErrFull)
	if found := answers(t, f, keys); slices.Contains(found[:500], false) || expect.CountTrue(found[550:]) > 10 {
		t.Errorf("%d keys are present", expect.CountTrue(found))
	}
}

func eventually(t *testing.T, f *Filter[string], key string, wantFound bool, wantErr error) {
	t.Helper()
	redistest.WaitUntil(t, 10*time.Second, func() error {
		if found, err := f.Test(key); found != wantFound || !errors.Is(err, wantErr) {
			return errors.Join(errors.New("Test has not changed"), err)
		}
		return nil
	})
}

func TestRefreshStalenessAndClose(t *testing.T) {
	before := goleak.IgnoreCurrent()
	t.Cleanup(func() { goleak.VerifyNone(t, before) })
	s, r := startServer(t), record("nonscaling")
	s.install(record("empty"))
	var down atomic.Bool
	f := s.open(s.intercepted(redistest.Any, func(send func() error) error {
		if down.Load() {
			return io.EOF
		}
		return send()
	}), MaxStaleness(500*time.Millisecond), RefreshEvery(20*time.Millisecond))
	s.install(r)
	eventually(t, f, items(0, 1)[0], true, nil)
	down.Store(true)
	eventually(t, f, "absent", true, bloomsync.ErrStale)
	down.Store(false)
	eventually(t, f, "absent", false, nil)
	s.remove()
	eventually(t, f, "absent", true, bloomsync.ErrNotFound)
	expect.Error(t, f.Add(ctx, "key"), bloomsync.ErrNotFound)
	f.Close()
	eventually(t, f, "absent", true, bloomsync.ErrClosed)
	expect.Error(t, f.Sync(ctx), bloomsync.ErrClosed)
}

// A real server refuses to load these, so they are always replayed.
func TestDamagedDumps(t *testing.T) {
	put := binary.LittleEndian.PutUint64
	for what, c := range map[string]struct {
		damage func(*replay)
		want   error
	}{
		"32-bit hash":    {func(p *replay) { p.header[12] &^= option64BitHash }, bloomsync.ErrVersion},
		"unknown option": {func(p *replay) { p.header[13] = 1 }, bloomsync.ErrVersion},
		"short header":   {func(p *replay) { p.header = p.header[:len(p.header)-1] }, bloomsync.ErrCorrupt},
		"wrong count":    {func(p *replay) { p.header[0]++ }, bloomsync.ErrCorrupt},
		"no bits":        {func(p *replay) { put(p.header[headerBytes+8:], 0) }, bloomsync.ErrCorrupt},
		"huge size":      {func(p *replay) { put(p.header[headerBytes:], 1<<39); put(p.header[headerBytes+8:], 1<<42) }, bloomsync.ErrCorrupt},
		"short body":     {func(p *replay) { p.body = p.body[:len(p.body)-1] }, bloomsync.ErrCorrupt},
		"zeroed body":    {func(p *replay) { clear(p.body) }, bloomsync.ErrCorrupt},
	} {
		s := startReplay(t)
		s.install(record("default-grown"))
		s.replay.set(c.damage)
		if _, err := Open[string](ctx, s.client, s.key); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v", what, err)
		}
	}
}

func TestServersAndKeysWithoutAFilter(t *testing.T) {
	s := startServer(t)
	expect.Error(t, expect.ErrorOf(Open[string](ctx, s.client, s.key)), bloomsync.ErrNotFound)
	expect.Error(t, expect.ErrorOf(Open[string](ctx, s.client, s.key, RefreshEvery(time.Hour))), bloomsync.ErrInvalid)
	if s.replay == nil {
		expect.OK(t, s.client.Set(ctx, s.key, "text", 0).Err())
		expect.Error(t, expect.ErrorOf(Open[string](ctx, s.client, s.key)), bloomsync.ErrMismatch)
	}
	stock, want := redistest.Start(t).Client(), ErrNoModule
	if stock.BFExists(ctx, "key", "item").Err() == nil {
		want = bloomsync.ErrNotFound // this binary has the module built in
	}
	expect.Error(t, expect.ErrorOf(Open[[]byte](ctx, stock, "key")), want)
}

func TestOtherServersWithBFCommandsAreNamed(t *testing.T) {
	for cause, imitate := range map[string]func(*replay){
		"valkey-bloom": func(p *replay) { p.noScanDump = true },
		"Dragonfly":    func(p *replay) { p.header = []byte("\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x40") },
	} {
		s := startReplay(t)
		s.install(record("empty"))
		s.onAdd(0, record("empty"))
		s.replay.set(imitate)
		if _, err := Open[string](ctx, s.client, s.key); !errors.Is(err, ErrNoModule) || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: got %v", cause, err)
		}
	}
}

func FuzzDump(f *testing.F) {
	for _, name := range recordings {
		f.Add(record(name).Scandump[0].Data, record(name).body(), uint8(100))
	}
	f.Fuzz(func(t *testing.T, header, body []byte, chunk uint8) {
		p := &replay{header: append([]byte{}, header...), body: body, chunk: int(chunk) + 1}
		scan := scanner(p.scan)
		c, err := scan.header()
		if err == nil {
			c, err = scan.dump(c)
		}
		if err != nil {
			if !errors.Is(err, bloomsync.ErrCorrupt) && !errors.Is(err, bloomsync.ErrVersion) && !errors.Is(err, ErrNoModule) {
				t.Fatalf("unclassified error: %v", err)
			}
			return
		}
		d := digestOf(body)
		if c.links[0].add(d); !c.test(d) || c.bytes() > uint64(len(body)) {
			t.Fatalf("%d bytes give a filter of %d, or it loses a key", len(body), c.bytes())
		}
	})
}

type spanKey struct{}

type valueSpy struct {
	*replay
	seen chan any
}

func (s valueSpy) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		select {
		case s.seen <- ctx.Value(spanKey{}):
		default:
		}
		return s.replay.ProcessPipelineHook(next)(ctx, cmds)
	}
}

func TestRefreshesHaveNoneOfOpensValues(t *testing.T) {
	spy, client := valueSpy{&replay{chunk: 16 << 20}, make(chan any)}, redis.NewClient(&redis.Options{Addr: "127.0.0.1:1"})
	spy.load(record("expansion4"))
	client.AddHook(spy) // which answers everything, so nothing is dialled
	f := expect.Must(Open[string](context.WithValue(ctx, spanKey{}, "start-up"), client, "filter", RefreshEvery(time.Millisecond)))
	if value := <-spy.seen; value != nil {
		t.Errorf("a refresh has the value %v", value)
	}
	f.Close()
	expect.OK(t, client.Close())
}

func TestAnArrayIsTheSameKeyAsItsBytes(t *testing.T) {
	s, r := startServer(t), record("expansion4")
	s.install(r)
	arrays, texts := expect.Must(Open[[16]byte](ctx, s.client, s.key)), expect.Must(Open[string](ctx, s.client, s.key))
	defer arrays.Close()
	defer texts.Close()
	present := 0
	for _, key := range items(0, r.Probed) {
		if len(key) == 16 {
			found := expect.Must(arrays.Test([16]byte([]byte(key))))
			if found != expect.Must(texts.Test(key)) {
				t.Fatalf("%q tests %v", key, found)
			} else if found {
				present++
			}
		}
	}
	s.onAdd(1, r)
	added := [16]byte{1}
	if expect.OK(t, arrays.AddAll(ctx, slices.Values([][16]byte{added}))); present == 0 || !expect.Must(arrays.Test(added)) {
		t.Errorf("%d keys are present, or the new one is not", present)
	}
}
