package integration

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/bitmap"
	"github.com/bloomsync/bloomsync/group"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
	"github.com/bloomsync/bloomsync/redisbloom"
)

type redisCall func(context.Context, redis.UniversalClient) error

func newGroupCall(call func(context.Context, *group.Group[string]) error) redisCall {
	return func(ctx context.Context, rdb redis.UniversalClient) error {
		g, err := group.New[string](rdb, "seen", 100, 0.01)
		if err != nil {
			return err
		}
		return call(ctx, g)
	}
}

// A call's name starts with its package, and ends with whether it reads or writes.
var callsOfAllPackages = map[string]redisCall{
	"root Load reads": func(ctx context.Context, rdb redis.UniversalClient) error {
		return expect.ErrorOf(bloomsync.Load[string](ctx, rdb, name))
	},
	"root OpenRemote reads": func(ctx context.Context, rdb redis.UniversalClient) error {
		return expect.ErrorOf(bloomsync.OpenRemote[string](ctx, rdb, name))
	},
	"root Open reads": func(ctx context.Context, rdb redis.UniversalClient) error {
		return expect.ErrorOf(bloomsync.Open[string](ctx, rdb, name, bloomsync.ReadOnly()))
	},
	"root Save writes": func(ctx context.Context, rdb redis.UniversalClient) error {
		return bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, 100, 0.01))
	},
	"group Test reads": newGroupCall(func(ctx context.Context, g *group.Group[string]) error {
		return expect.ErrorOf(g.Test(ctx, "ann", "key"))
	}),
	"group Add writes": newGroupCall(func(ctx context.Context, g *group.Group[string]) error { return g.Add(ctx, "ann", "key") }),
	"group AddBatch writes": newGroupCall(func(ctx context.Context, g *group.Group[string]) error {
		return g.AddBatch(ctx, "ann", expect.Named("key", 100))
	}),
	"bitmap Load reads": func(ctx context.Context, rdb redis.UniversalClient) error {
		return expect.ErrorOf(bitmap.Load(ctx, rdb, "active", 0))
	},
	"bitmap Save writes": func(ctx context.Context, rdb redis.UniversalClient) error {
		return bitmap.Save(ctx, rdb, "active", expect.Must(bitmap.New(8)))
	},
	"bitmap Set writes": func(ctx context.Context, rdb redis.UniversalClient) error {
		b, err := bitmap.Open(ctx, rdb, "active", 8)
		if err != nil {
			return err
		}
		return b.Set(ctx, 1)
	},
	"redisbloom Open reads": func(ctx context.Context, rdb redis.UniversalClient) error {
		return expect.ErrorOf(redisbloom.Open[string](ctx, rdb, "bf"))
	},
}

// mockBFReplies makes a server without the module answer BF commands as the module would.
func mockBFReplies(t *testing.T, s *redistest.Server, reply string) *redis.Client {
	rdb := s.Client()
	rdb.AddHook(bfReplyHook{rdb.Eval(t.Context(), "return redis.error_reply(ARGV[1])", nil, reply).Err()})
	return rdb
}

type bfReplyHook struct{ err error }

func (bfReplyHook) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (bfReplyHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }

func (b bfReplyHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		err := next(ctx, cmds)
		if strings.HasPrefix(cmds[0].Name(), "bf.") {
			cmds[0].SetErr(b.err)
			return b.err
		}
		return err
	}
}

func TestErrors_SameCauseSameErrorInEveryPackage(t *testing.T) {
	clientOf := func(t *testing.T, o redis.Options) *redis.Client {
		o.MaxRetries, o.DialerRetries = -1, 1
		return redistest.NewClient(t, &o)
	}
	for cause, c := range map[string]struct {
		stage          func(*testing.T, *redistest.Server) redis.UniversalClient
		expected       error
		transient      bool
		only           string   // a word in the names of the calls that meet it
		exemptPackages []string // for which it is no failure
	}{
		"a nil client": {expected: bloomsync.ErrInvalid, stage: func(*testing.T, *redistest.Server) redis.UniversalClient { return nil }},
		"a closed client": {expected: bloomsync.ErrInvalid, stage: func(t *testing.T, s *redistest.Server) redis.UniversalClient {
			rdb := redis.NewClient(&redis.Options{Addr: s.Addr})
			expect.OK(t, rdb.Close())
			return rdb
		}},
		"a server that is down": {expected: bloomsync.ErrTryAgain, transient: true, stage: func(t *testing.T, s *redistest.Server) redis.UniversalClient {
			s.Kill()
			return clientOf(t, redis.Options{Addr: s.Addr})
		}},
		"a wrong password": {expected: bloomsync.ErrRefused, stage: func(t *testing.T, s *redistest.Server) redis.UniversalClient {
			return clientOf(t, redis.Options{Addr: s.Addr, Username: "nobody", Password: "hunter2"})
		}},
		"an ACL": {expected: bloomsync.ErrRefused, stage: func(t *testing.T, s *redistest.Server) redis.UniversalClient {
			s.Do("acl", "setuser", "app", "on", ">hunter2", "+@all", "~other:*")
			return clientOf(t, redis.Options{Addr: s.Addr, Username: "app", Password: "hunter2"})
		}},
		"maxmemory": {expected: bloomsync.ErrTryAgain, transient: true, only: "writes", stage: func(_ *testing.T, s *redistest.Server) redis.UniversalClient {
			s.Configure("maxmemory", 1)
			return s.Client()
		}},
		"a Redis replica, as in a failover": {expected: bloomsync.ErrTryAgain, transient: true, stage: func(t *testing.T, s *redistest.Server) redis.UniversalClient {
			s.Do("replicaof", "127.0.0.1", redistest.Start(t).Port())
			return clientOf(t, redis.Options{Addr: s.Addr})
		}},
		"a missing key": {expected: bloomsync.ErrNotFound, only: "reads", exemptPackages: []string{"group"}, stage: func(t *testing.T, s *redistest.Server) redis.UniversalClient {
			return mockBFReplies(t, s, "ERR not found")
		}},
		"a key of another type": {expected: bloomsync.ErrCorrupt, stage: func(t *testing.T, s *redistest.Server) redis.UniversalClient {
			for _, key := range []string{metaKey, "bloomsync:seen/ann", "active"} {
				s.Do("rpush", key, "a list")
			}
			return mockBFReplies(t, s, "WRONGTYPE Operation against a key holding the wrong kind of value")
		}},
		"a missing module": {expected: bloomsync.ErrRefused, only: "redisbloom", stage: func(t *testing.T, s *redistest.Server) redis.UniversalClient {
			return mockBFReplies(t, s, "ERR unknown command 'bf.scandump'")
		}},
	} {
		t.Run(cause, func(t *testing.T) {
			server, _ := startParallelServer(t)
			rdb := c.stage(t, server)
			for call, run := range callsOfAllPackages {
				if pkg, _, _ := strings.Cut(call, " "); !strings.Contains(call, c.only) || strings.Contains(strings.Join(c.exemptPackages, " "), pkg) {
					continue
				}
				err := run(newTimeoutContext(t, 3*time.Second), rdb) // Open waits for an outage to end
				if !errors.Is(err, c.expected) || errors.Is(err, bloomsync.ErrTryAgain) != c.transient || strings.Contains(err.Error(), "hunter2") {
					t.Errorf("%s: %v; ErrTryAgain is %v", call, err, errors.Is(err, bloomsync.ErrTryAgain))
				}
			}
		})
	}
}

func TestErrors_TransientErrorsMatchErrTryAgain(t *testing.T) {
	for _, err := range []error{bloomsync.ErrBusy, bloomsync.ErrInterrupted, bloomsync.ErrIncomplete, bloomsync.ErrBacklogFull} {
		expect.Error(t, err, bloomsync.ErrTryAgain)
	}
	expect.Error(t, redisbloom.ErrFull, bloomsync.ErrTooLarge)
	server, rdb := startParallelServer(t)
	proxy := server.Proxy()
	disconnected, deleted := openShared(t, proxy.Client(), create, bloomsync.MaxStaleness(50*time.Millisecond)), openShared(t, rdb)
	proxy.Cut()
	defer proxy.Heal()
	expect.OK(t, bloomsync.Delete(ctx, rdb, name))
	expect.Error(t, deleted.Sync(ctx), bloomsync.ErrNotFound)
	waitUntil(t, "staleness", func() bool { return disconnected.Status().Doubt != nil })
	for s, transient := range map[*shared]bool{disconnected: true, deleted: false} {
		if _, err := s.Test("key"); !errors.Is(err, bloomsync.ErrStale) || errors.Is(err, bloomsync.ErrTryAgain) != transient {
			t.Errorf("%v; expected ErrTryAgain to be %v", err, transient)
		}
	}
}

func TestErrors_InvalidArgumentsWriteNothing(t *testing.T) {
	server, rdb := startParallelServer(t)
	f := filtertest.NewFilter(nil, 10, 0.01)
	for _, missing := range []*bloomsync.Filter[string]{nil, {}} {
		expect.Error(t, bloomsync.Save(ctx, rdb, name, missing), bloomsync.ErrInvalid)
		expect.Error(t, bloomsync.Replace(ctx, rdb, name, missing), bloomsync.ErrInvalid)
	}
	expect.Error(t, bloomsync.Save(ctx, rdb, "", f), bloomsync.ErrInvalid)
	expect.Error(t, bloomsync.Save(ctx, rdb, strings.Repeat("n", 1025), f), bloomsync.ErrTooLarge)
	expect.Error(t, bloomsync.Save(ctx, rdb, name, f, bloomsync.TTL(-time.Second)), bloomsync.ErrInvalid)
	expect.Error(t, bloomsync.Expire(ctx, rdb, name, time.Hour), bloomsync.ErrNotFound)
	for _, opts := range [][]bloomsync.OpenOption{
		{bloomsync.CreateIfMissing(0, 0.01)}, {create, bloomsync.Backlog(0)}, {create, bloomsync.MaxStaleness(-1)}, {create, bloomsync.ReadOnly()},
	} {
		expect.Error(t, expect.ErrorOf(bloomsync.Open[string](ctx, rdb, name, opts...)), bloomsync.ErrInvalid)
	}
	if keys := server.Keys("*"); len(keys) > 0 {
		t.Errorf("refused calls wrote %q", keys)
	}
}

func TestErrors_GeometryOrKeyKindMismatch(t *testing.T) {
	_, rdb := startParallelServer(t)
	keys := expect.Named("key", 100)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(keys, 1000, 0.01)))
	expect.Error(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, 5000, 0.01)), bloomsync.ErrMismatch)
	expect.Error(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, 1000, 0.01, bloomsync.Seed(1))), bloomsync.ErrMismatch)
	expect.Error(t, bloomsync.Save(ctx, rdb, name, expect.Must(bloomsync.New[int](1000, 0.01))), bloomsync.ErrMismatch)
	expect.Error(t, expect.ErrorOf(bloomsync.Load[int](ctx, rdb, name)), bloomsync.ErrMismatch)
	expect.Error(t, expect.ErrorOf(bloomsync.Open[int](ctx, rdb, name)), bloomsync.ErrMismatch)
	expect.Error(t, expect.ErrorOf(bloomsync.OpenRemote[int](ctx, rdb, name)), bloomsync.ErrMismatch)
	filtertest.AssertContainsAll(t, expect.Must(bloomsync.Load[[]byte](ctx, rdb, name)), [][]byte{[]byte(keys[0])})
}

func TestErrors_WindowOrMirrorMismatch(t *testing.T) {
	_, rdb := startParallelServer(t)
	describe := map[time.Duration]string{0: "no window", time.Hour: "1h0m0s", time.Minute: "1m0s"}
	for stored := range describe {
		expect.OK(t, bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(nil, 1000, 0.01, bloomsync.Window(stored)), bloomsync.Mirror()))
		for asked := range describe {
			requested := bloomsync.CreateIfMissing(5, 0.5, bloomsync.Window(asked))
			if asked == stored {
				openShared(t, rdb, requested)
				openRemote(t, rdb, requested)
				continue
			}
			errs := []error{
				expect.ErrorOf(bloomsync.Open[string](ctx, rdb, name, requested)),
				expect.ErrorOf(bloomsync.Open[string](ctx, rdb, name, requested, bloomsync.AllowOffline())),
				expect.ErrorOf(bloomsync.OpenRemote[string](ctx, rdb, name, requested)),
			}
			if asked == 0 {
				errs = append(errs, expect.ErrorOf(bloomsync.OpenFrom(ctx, rdb, name, newSource(nil), requested)))
			}
			for _, err := range errs {
				if expect.Error(t, err, bloomsync.ErrMismatch); !strings.Contains(err.Error(), describe[stored]) || !strings.Contains(err.Error(), describe[asked]) {
					t.Errorf("%v does not name both windows", err)
				}
			}
		}
	}
	expect.OK(t, bloomsync.Save(ctx, rdb, "plain", filtertest.NewFilter(nil, 1000, 0.01)))
	expect.Error(t, expect.ErrorOf(bloomsync.Open[string](ctx, rdb, "plain", bloomsync.Mirror())), bloomsync.ErrMismatch)
	expect.Error(t, expect.ErrorOf(bloomsync.Open[string](ctx, rdb, "plain", bloomsync.Mirror(), create)), bloomsync.ErrMismatch)
}

func TestErrors_CaseFoldingMismatchAfterReplace(t *testing.T) {
	_, rdb := startParallelServer(t)
	s, r := openShared(t, rdb, create, bloomsync.Mirror()), openRemote(t, rdb)
	lower := expect.Must(bloomsync.New[string](100, 0.01, bloomsync.Seed(bloomsync.LowerCaseSeed)))
	lower.Add("ann")
	expect.OK(t, bloomsync.Replace(ctx, rdb, name, lower))
	expect.Error(t, expect.ErrorOf(s.TestFresh(ctx, "Ann")), bloomsync.ErrMismatch)
	expect.Error(t, expect.ErrorOf(s.AddIfNew(ctx, "Bob")), bloomsync.ErrMismatch)
	expect.Error(t, expect.ErrorOf(r.Test(ctx, "Ann")), bloomsync.ErrMismatch)
	if again := openShared(t, rdb); !again.Stats().LowerCase || checkContainsAll(again, []string{"ann"}) != nil {
		t.Error("it cannot be opened again")
	}
}

func TestErrors_NewerFormatIsNotModified(t *testing.T) {
	server, rdb := startParallelServer(t)
	f := filtertest.NewFilter(nil, 100, 0.01)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, f))
	server.Do("hset", metaKey, "format", "3")
	expect.Error(t, getLoadError(rdb), bloomsync.ErrVersion)
	expect.Error(t, bloomsync.Replace(ctx, rdb, name, f), bloomsync.ErrVersion)
	expect.Error(t, bloomsync.Delete(ctx, rdb, name), bloomsync.ErrVersion)
	expect.Error(t, expect.ErrorOf(bloomsync.Open[string](ctx, rdb, name, create)), bloomsync.ErrVersion)
}

func TestErrors_UnknownHashIsErrVersionAndIsNotRepaired(t *testing.T) {
	t.Parallel()
	for _, metaIsLost := range []bool{false, true} {
		t.Run(fmt.Sprint("metaIsLost=", metaIsLost), func(t *testing.T) {
			server, rdb := startParallelServer(t)
			db := newTable(10)
			live := openFrom(t, rdb, db.scan, create, noGrace)
			// As a later release would commit it.
			expect.OK(t, rdb.Eval(ctx, `
				local head = redis.call('HGET', KEYS[1], 'head')
				local state = string.gsub(redis.call('HGET', KEYS[1], 'state'), '"hash":1', '"hash":200')
				local position = string.format('%.0f-1', string.match(head, '^%d+') + 1)
				redis.call('XADD', KEYS[2], position, 'prev', head, 'state', state)
				redis.call('HSET', KEYS[1], 'state', state, 'version', position, 'head', position)
				return ARGV[1] == '1' and redis.call('DEL', KEYS[1]) or 0`, []string{metaKey, logKey}, metaIsLost).Err())
			meta, logLength := rdb.HGetAll(ctx, metaKey).Val(), rdb.XLen(ctx, logKey).Val()

			expect.Error(t, live.Sync(ctx), bloomsync.ErrVersion)
			expect.Error(t, expect.ErrorOf(live.Test("absent")), bloomsync.ErrVersion)
			expect.Error(t, expect.ErrorOf(bloomsync.OpenFrom(ctx, server.Client(), name, db.scan, create)), bloomsync.ErrVersion)
			if !metaIsLost {
				expect.Error(t, getLoadError(rdb), bloomsync.ErrVersion)
				expect.Error(t, expect.ErrorOf(bloomsync.OpenRemote[string](ctx, rdb, name)), bloomsync.ErrVersion)
				expect.Error(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, 100, 0.01)), bloomsync.ErrVersion)
			}
			if !maps.Equal(meta, rdb.HGetAll(ctx, metaKey).Val()) || logLength != rdb.XLen(ctx, logKey).Val() {
				t.Error("the filter was changed")
			}
		})
	}
}

func TestErrors_UnknownHashOfGroupMemberIsErrVersion(t *testing.T) {
	_, rdb := startParallelServer(t)
	g := expect.Must(group.New[string](rdb, "seen", 100, 0.01))
	expect.OK(t, g.Add(ctx, "ann", "key"))
	expect.OK(t, rdb.SetRange(ctx, "bloomsync:seen/ann", 5, "\xc8").Err())
	expect.Error(t, expect.ErrorOf(g.Test(ctx, "ann", "key")), bloomsync.ErrVersion)
	expect.Error(t, g.Add(ctx, "ann", "key"), bloomsync.ErrVersion)
}
