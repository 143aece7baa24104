package main

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/bloomsync/bloomsync/bitmap"
	"github.com/bloomsync/bloomsync/group"
	"github.com/bloomsync/bloomsync/internal/redistest"
	"github.com/bloomsync/bloomsync/redisbloom"
)

// repeated times n calls of run.
func repeated(n int, run func()) func() float64 {
	return func() float64 {
		return timed(n, func() {
			for range n {
				run()
			}
		})
	}
}

func groupSuite(server *redistest.Server, rdb *redis.Client) {
	const members, capacity, candidates = 100_000, 1000, 500
	g := must(group.New[[]byte](rdb, "seen", capacity, 0.01, group.TTL(time.Hour)))
	keys, before := newKeyMaker(uneven).sequence(0, block).bytes, server.Number("memory", "used_memory")
	var adding errgroup.Group
	adding.SetLimit(4)
	for member := range members {
		// A member's string has its full size from its first key on.
		adding.Go(func() error { return g.Add(ctx, "user:"+strconv.Itoa(member), keys[member]) })
	}
	check(adding.Wait())
	perMember := float64(server.Number("memory", "used_memory")-before) / members
	check(g.AddBatch(ctx, "user:0", keys[:capacity]))
	check(g.AddBatch(ctx, "heavy", keys))
	stats := must(g.Filter(ctx, "user:0")).Stats()
	fmt.Printf("\n%d members for %d keys: %.0f bytes each in Redis, %.2f× the %d bytes of bits; rate when full %s.\n",
		members, capacity, perMember, perMember/float64(stats.Bytes), stats.Bytes, percent(stats.FalsePositiveRate))

	lua, found, asked := inLua(rdb, "lua", classicBits(capacity)), make([]bool, candidates), keys[capacity-candidates/2:][:candidates]
	lua.add(keys[:capacity])
	next := 0
	newMember := func() string { next++; return "new:" + strconv.Itoa(next) }
	names := []string{"Lua GETBIT loop, 500 keys", "TestBatch, 500 keys", "the same, member grown 100×", "Test", "AddIfNew", "AddIfNewBatch, 500 keys"}
	t := race(repeated(200, func() { lua.test(asked, found) }),
		repeated(200, func() { check(g.TestBatch(ctx, "user:0", asked, found)) }),
		repeated(200, func() { check(g.TestBatch(ctx, "heavy", asked, found)) }),
		repeated(200, func() { must(g.Test(ctx, "user:0", keys[0])) }),
		repeated(200, func() { must(g.AddIfNew(ctx, newMember(), keys[0])) }),
		repeated(20, func() { check(g.AddIfNewBatch(ctx, newMember(), asked, found)) }))
	table("One member", "call", "µs", "speed ÷ the Lua loop")
	for i, name := range names {
		row(name, figure(t[i]/1000), figure(t[0]/t[i]))
	}
}

func bitmapSuite(_ *redistest.Server, rdb *redis.Client) {
	const size = 100_000_000
	b, ids := must(bitmap.New(size)), make([]uint64, block)
	for range size / 10 {
		check(b.Set(rand.Uint64N(size)))
	}
	check(bitmap.Replace(ctx, rdb, "active", b))
	other, found := must(bitmap.Load(ctx, rdb, "active", size)), make([]bool, block)
	t := race(func() float64 {
		for i := range ids {
			ids[i] = rand.Uint64N(size)
		}
		return timed(block, func() {
			for i, id := range ids {
				found[i] = b.Get(id)
			}
		})
	}, repeated(2000, func() { check(rdb.GetBit(ctx, "active", rand.Int64N(size)).Err()) }),
		repeated(1, func() { b.Count() }), repeated(1, func() { check(rdb.BitCount(ctx, "active", nil).Err()) }),
		repeated(1, func() { b.And(other) }), repeated(1, func() { check(rdb.BitOpAnd(ctx, "both", "active", "active").Err()) }),
		repeated(1, func() { must(bitmap.Load(ctx, rdb, "active", size)) }), repeated(1, func() { check(rdb.Get(ctx, "active").Err()) }),
		repeated(1, func() { check(bitmap.Save(ctx, rdb, "active", b)) }), repeated(1, func() { check(rdb.Set(ctx, "plain", make([]byte, size/8), 0).Err()) }))
	table("100 million IDs, a tenth of them set", "call", "µs", "Redis's own", "µs", "speed ratio")
	for i, names := range [][2]string{{"Get", "GETBIT"}, {"Count", "BITCOUNT"}, {"And", "BITOP AND"}, {"Load", "GET"}, {"Save", "SET"}} {
		row(names[0], figure(t[2*i]/1000), names[1], figure(t[2*i+1]/1000), times(t[2*i+1]/t[2*i]))
	}
}

func redisbloomSuite(server *redistest.Server, rdb *redis.Client) {
	if !hasBloomModule(server) {
		fmt.Println("\nThis server has no BF commands.")
		return
	}
	table("A RedisBloom filter at 1%", "keys", "Test ns", "BF.EXISTS ns", "speed ratio", "answers that differ, of 100,000", "Sync ms")
	for _, keys := range []int{1e5, 1e7} {
		module := inBloomModule(rdb, "bf", keys)
		fill(keys, func(b batch) {
			for part := range slices.Chunk(b.bytes, 1000) {
				module.add(part)
			}
		})
		f := must(redisbloom.Open[[]byte](ctx, rdb, "bf", redisbloom.MaxStaleness(0), redisbloom.RefreshEvery(time.Hour)))
		local := func(b batch, found []bool) { check(f.TestBatch(b.bytes, found)) }
		asked, ours, theirs, differ := newKeyMaker(uneven).lookups(keys), make([]bool, block), make([]bool, block), 0
		local(asked, ours)
		module.test(asked.bytes, theirs)
		for i := range ours {
			if ours[i] != theirs[i] {
				differ++
			}
		}
		t := race(lookingUp(keys, local), repeated(2000, func() { module.test(fresh(1), theirs) }), repeated(1, func() { check(f.Sync(ctx)) }))
		row(fmt.Sprintf("%.0e", float64(keys)), figure(t[0]), figure(t[1]), times(t[1]/t[0]), strconv.Itoa(differ), figure(t[2]/1e6))
		f.Close()
	}
}
