package group_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/group"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

var ctx = context.Background()

const annsKey = "bloomsync:seen/ann"

func seen(rdb redis.UniversalClient, capacity uint64, rate float64, opts ...group.Option) *group.Group[string] {
	return expect.Must(group.New[string](rdb, "seen", capacity, rate, opts...))
}

func present(t *testing.T, g *group.Group[string], member string, keys []string) int {
	t.Helper()
	found := make([]bool, len(keys))
	expect.OK(t, g.TestBatch(ctx, member, keys, found))
	return expect.CountTrue(found)
}

func TestMembersAreApartOnCluster(t *testing.T) {
	rdb := redistest.StartCluster(t, false).Client(false)
	g, members := seen(rdb, 100, 1e-6), []string{"ann", "{ann}", "a/b", "a%2Fb", "*", "名前", "}{"}
	for _, member := range members {
		if expect.Must(g.Test(ctx, member, member)) || !expect.Must(g.AddIfNew(ctx, member, member)) || expect.Must(g.AddIfNew(ctx, member, member)) {
			t.Errorf("%q is not new exactly once", member)
		}
	}
	expect.OK(t, expect.Must(group.New[string](rdb, "seen/a", 100, 1e-6)).AddBatch(ctx, "b", members))
	for _, member := range members {
		if f := expect.Must(g.Filter(ctx, member)); !f.Test(member) || present(t, g, member, members) != 1 {
			t.Errorf("%q has other keys than its own", member)
		}
		expect.OK(t, g.Delete(ctx, member))
		if expect.Must(g.Filter(ctx, member)).Stats().EstimatedKeys != 0 || present(t, g, member, members) != 0 {
			t.Errorf("%q is not empty after Delete", member)
		}
	}
}

func TestAHeavyMemberKeepsTheRateInFewRoundTrips(t *testing.T) {
	server := redistest.Start(t)
	for _, rate := range []float64{0.5, 0.1, 0.01, 1e-9} {
		rdb := server.Client()
		g, keys := seen(rdb, 200, rate), expect.Named("item", 20_000)
		expect.OK(t, errors.Join(g.Delete(ctx, "ann"), g.AddBatch(ctx, "ann", keys[:200])))
		alone := expect.Must(bloomsync.New[string](200, rate))
		alone.AddBatch(keys[:200])
		if fetched := expect.Must(g.Filter(ctx, "ann")); fetched.Stats() != alone.Stats() || alone.Union(fetched) != nil {
			t.Errorf("rate %v: the member has %+v, and a Filter %+v", rate, fetched.Stats(), alone.Stats())
		}

		trips := redistest.RoundTrips(rdb)
		expect.OK(t, g.AddBatch(ctx, "ann", keys[:10_000]))
		expect.OK(t, g.AddIfNewBatch(ctx, "ann", keys[10_000:], make([]bool, 10_000)))
		if n := present(t, g, "ann", keys); n != len(keys) || trips.Load() != 5 {
			t.Errorf("rate %v: %d keys are present after %d round trips", rate, n, trips.Load())
		}
		stats := expect.Must(g.Filter(ctx, "ann")).Stats()
		const asked = 200_000
		if n := present(t, g, "ann", expect.Named("absent", asked)); float64(n) > rate*asked || stats.FalsePositiveRate > rate {
			t.Errorf("rate %v: %d false positives; %+v", rate, n, stats)
		}
		if memory := server.KeyMemory(annsKey); float64(memory) > 1.3*float64(stats.Bytes) {
			t.Errorf("rate %v: %d bytes take %d in Redis", rate, stats.Bytes, memory)
		}
	}
}

func TestAddIfNewHasOneWinner(t *testing.T) {
	g, keys := seen(redistest.Start(t).Client(), 50, 1e-9), expect.Named("item", 1000)
	wins := make([]atomic.Int32, len(keys))
	var racers errgroup.Group
	for size := 1; size <= 1000; size *= 10 {
		racers.Go(func() (err error) {
			added := make([]bool, size)
			for first := 0; first < len(keys) && err == nil; first += size {
				err = g.AddIfNewBatch(ctx, "ann", keys[first:first+size], added)
				for i := range added {
					if added[i] {
						wins[first+i].Add(1)
					}
				}
			}
			return err
		})
	}
	expect.OK(t, racers.Wait())
	for i := range wins {
		if n := wins[i].Load(); n != 1 {
			t.Fatalf("%s has %d winners", keys[i], n)
		}
	}
}

func TestALostReplyIsAnErrorNotALoss(t *testing.T) {
	server := redistest.Start(t)
	g := seen(redistest.NewClient(t, &redis.Options{Addr: server.Addr, ReadTimeout: 200 * time.Millisecond}), 100, 0.01)
	expect.OK(t, g.Add(ctx, "ann", "loads the script"))
	server.Signal("STOP")
	time.AfterFunc(300*time.Millisecond, func() { server.Signal("CONT") })
	if won, err := g.AddIfNew(ctx, "ann", "item"); !won && err == nil {
		t.Error("the only caller lost")
	}
	expect.OK(t, server.Admin.Ping(ctx).Err())
}

func TestStoredSizesWin(t *testing.T) {
	rdb := redistest.Start(t).Client()
	keys := expect.Named("item", 3000)
	expect.OK(t, seen(rdb, 100, 1e-9).AddBatch(ctx, "ann", keys[:1000]))
	g, added := seen(rdb, 5000, 0.1), make([]bool, len(keys))
	expect.OK(t, g.AddIfNewBatch(ctx, "ann", keys, added))
	if slices.Index(added, true) != 1000 || expect.CountTrue(added) != 2000 || expect.Must(g.Filter(ctx, "ann")).Stats().TargetRate != 1e-9 {
		t.Errorf("%d keys were new", expect.CountTrue(added))
	}
}

func TestTTLIsRenewedByWritesAndSurvivesGrowth(t *testing.T) {
	server := redistest.Start(t)
	rdb := server.Client()
	g := seen(rdb, 10, 0.01, group.TTL(time.Hour))
	expect.OK(t, g.Add(ctx, "ann", "item"))
	server.Do("expire", annsKey, 100)
	expect.OK(t, seen(rdb, 10, 0.01).AddBatch(ctx, "ann", expect.Named("item", 100)))
	kept := rdb.TTL(ctx, annsKey).Val()
	expect.OK(t, g.Add(ctx, "ann", "item"))
	if renewed := rdb.TTL(ctx, annsKey).Val(); kept <= 0 || kept > 100*time.Second || renewed < 59*time.Minute {
		t.Errorf("the TTL was %v, and then %v", kept, renewed)
	}
}

func TestBadInput(t *testing.T) {
	server := redistest.Start(t)
	rdb := server.Client()
	expect.Error(t, expect.ErrorOf(group.New[string](rdb, "", 10, 0.01)), bloomsync.ErrInvalid)
	expect.Error(t, expect.ErrorOf(group.New[string](rdb, "seen", 10, 1)), bloomsync.ErrInvalid)
	expect.Error(t, expect.ErrorOf(group.New[string](rdb, "seen", 1e8, 0.01)), bloomsync.ErrTooLarge)
	expect.Error(t, expect.ErrorOf(group.New[string](rdb, "seen", 10, 0.01, group.TTL(-1))), bloomsync.ErrInvalid)
	g := seen(rdb, 10, 0.01)
	expect.Error(t, g.Add(ctx, "", "item"), bloomsync.ErrInvalid)
	expect.OK(t, g.AddBatch(ctx, "ann", expect.Named("item", 100)))
	expect.Error(t, expect.Must(group.New[int](rdb, "seen", 10, 0.01)).Add(ctx, "ann", 1), bloomsync.ErrMismatch)

	value := rdb.Get(ctx, annsKey).Val()
	for damaged, want := range map[string]error{
		"": bloomsync.ErrCorrupt, "text": bloomsync.ErrCorrupt, value[:16]: bloomsync.ErrCorrupt, value[:len(value)-1]: bloomsync.ErrCorrupt,
		value + "x": bloomsync.ErrCorrupt, string(make([]byte, len(value))): bloomsync.ErrCorrupt, value[:4] + "\x02" + value[5:]: bloomsync.ErrVersion,
	} {
		server.Do("set", annsKey, damaged)
		found, err := g.Test(ctx, "ann", "absent")
		expect.Error(t, err, want)
		if expect.Error(t, g.Add(ctx, "ann", "item"), want); !found || rdb.Get(ctx, annsKey).Val() != damaged {
			t.Errorf("a damaged value of %d bytes says no, or was written to", len(damaged))
		}
	}
	server.Do("del", annsKey)
	server.Do("rpush", annsKey, "x")
	expect.Error(t, g.Add(ctx, "ann", "item"), bloomsync.ErrCorrupt)
	expect.Error(t, expect.ErrorOf(g.Test(ctx, "ann", "item")), bloomsync.ErrCorrupt)
}

func TestAMemberAtTheLimitRefusesNewKeys(t *testing.T) {
	server := redistest.Start(t)
	g := seen(server.Client(), 5e6, 0.01)
	expect.OK(t, g.Add(ctx, "ann", "first"))
	server.Do("setrange", annsKey, 28, make([]byte, 4)) // no room is left
	expect.OK(t, g.Add(ctx, "ann", "first"))
	expect.Error(t, g.Add(ctx, "ann", "second"), bloomsync.ErrTooLarge)
}

func TestGoldenMember(t *testing.T) {
	server := redistest.Start(t)
	g, keys := seen(server.Client(), 20, 0.01), expect.Named("item", 200)
	build := func() []byte {
		expect.OK(t, errors.Join(g.Delete(ctx, "ann"), g.AddBatch(ctx, "ann", keys[:100])))
		return expect.Must(server.Admin.Get(ctx, annsKey).Bytes())
	}
	server.Do("set", annsKey, expect.Golden(t, "v1-member.bin", build))
	before := present(t, g, "ann", keys[:100])
	expect.OK(t, g.AddBatch(ctx, "ann", keys[100:]))
	if after := present(t, g, "ann", keys); before != 100 || after != 200 {
		t.Errorf("%d and then %d keys are present", before, after)
	}
}

var redisAddr = "localhost:6379"

func ExampleGroup() {
	ctx, rdb := context.Background(), redis.NewClient(&redis.Options{Addr: redisAddr})
	seen, err := group.New[int64](rdb, "seen", 1000, 0.01, group.TTL(30*24*time.Hour))
	if err != nil {
		panic(err)
	}
	if err := seen.Add(ctx, "user:42", 102); err != nil {
		panic(err)
	}
	candidates, shown := []int64{101, 102, 103}, make([]bool, 3)
	err = seen.TestBatch(ctx, "user:42", candidates, shown)
	fmt.Println(shown, err) // [false true false] <nil>
}

func TestExample(t *testing.T) {
	redisAddr = redistest.Start(t).Addr
	if got := expect.Printed(t, ExampleGroup); got != "[false true false] <nil>\n" {
		t.Errorf("the example prints %q", got)
	}
}

func TestALargeBatchStoresWhatSmallOnesDo(t *testing.T) {
	server := redistest.Start(t)
	rdb, keys := server.Client(), expect.Named("item", 1500)
	keys = append(keys, keys[:300]...)
	trips := redistest.RoundTrips(rdb)
	for _, rate := range []float64{0.5, 0.1, 0.01, 1e-9} {
		server.Do("flushall")
		var answers [2][]bool
		for i, each := range []int{50, 600} {
			member := fmt.Sprint(i)
			expect.OK(t, seen(rdb, 100, rate).Add(ctx, member, "first"))
			g := seen(rdb, 100+uint64(100*rate), rate, group.TTL(time.Hour)) // at some rates, with other sizes than the member's
			for part := range slices.Chunk(keys, each) {
				added := make([]bool, len(part))
				expect.OK(t, g.AddIfNewBatch(ctx, member, part, added))
				answers[i] = append(answers[i], added...)
			}
		}
		if !slices.Equal(answers[0], answers[1]) || rdb.Get(ctx, "bloomsync:seen/0").Val() != rdb.Get(ctx, "bloomsync:seen/1").Val() {
			t.Errorf("rate %v: the two ways differ", rate)
		}
		if left := rdb.PTTL(ctx, "bloomsync:seen/1").Val(); left < 59*time.Minute {
			t.Errorf("rate %v: the TTL is %v", rate, left)
		}
	}
	server.Do("config", "resetstat")
	before := trips.Load()
	expect.OK(t, seen(rdb, 1000, 0.01).AddBatch(ctx, "new", keys))
	if n := trips.Load() - before; n != 2 || server.Info("commandstats", "cmdstat_setbit") != "" {
		t.Errorf("a large batch took %d round trips, or set bits one by one", n)
	}
}

func TestALargeBatchErasesNoWriteThatComesBetween(t *testing.T) {
	server := redistest.Start(t)
	for _, earlier := range [][]string{nil, {"earlier"}} {
		server.Do("flushall")
		rdb, keys := server.Client(), expect.Named("item", 500)
		g, other := seen(rdb, 1000, 1e-6), seen(server.Client(), 1000, 1e-6)
		expect.OK(t, other.AddBatch(ctx, "ann", earlier))
		redistest.Before(t, rdb, redistest.Named("evalsha").Nth(1), func() { expect.OK(t, other.AddBatch(ctx, "ann", []string{"between", keys[7]})) })
		added := make([]bool, len(keys))
		expect.OK(t, g.AddIfNewBatch(ctx, "ann", keys, added))
		all := slices.Concat(keys, earlier, []string{"between"})
		if added[7] || expect.CountTrue(added) != len(keys)-1 || present(t, g, "ann", all) != len(all) {
			t.Errorf("%d keys are new, and %d of %d present", expect.CountTrue(added), present(t, g, "ann", all), len(all))
		}
	}
}
