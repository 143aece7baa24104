package main

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/group"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// manyKeys are made once, so that no writer has a pause in which to catch up.
var manyKeys = sync.OnceValue(func() [][]byte {
	keys, flat := make([][]byte, 5e6), make([]byte, 0, 53*5e6)
	for i := range keys {
		start := len(flat)
		flat = uneven.append(flat, uint64(i))
		keys[i] = flat[start:]
	}
	return keys
})

// spread times write on a share of n keys in each of some goroutines, and then end.
func spread(goroutines, n int, write func(keys [][]byte), end func()) float64 {
	keys := manyKeys()[:n]
	return timed(n, func() {
		var wg sync.WaitGroup
		for part := range slices.Chunk(keys, (n+goroutines-1)/goroutines) {
			wg.Go(func() { write(part) })
		}
		wg.Wait()
		end()
	})
}

// load is a number of keys for a new filter.
type load struct{ capacity, keys, goroutines int }

// writing times write, with the Flush.
func writing(rdb *redis.Client, l load, write func(s *shared, keys [][]byte), opts ...bloomsync.OpenOption) func() float64 {
	return func() (ns float64) {
		s := openShared(rdb, "written", l.capacity, opts...)
		ns = spread(l.goroutines, l.keys, func(keys [][]byte) { write(s, keys) }, func() { check(s.Flush(ctx)) })
		check(errors.Join(s.Close(ctx), bloomsync.Delete(ctx, rdb, "written")))
		return ns
	}
}

func addSingly(s *shared, keys [][]byte) {
	for _, key := range keys {
		check(s.Add(ctx, key))
	}
}

func addInBatch(s *shared, keys [][]byte) {
	for part := range slices.Chunk(keys, block) {
		check(s.AddBatch(ctx, part))
	}
}

func claimBy(n int) func(*shared, [][]byte) {
	return func(s *shared, keys [][]byte) {
		added := make([]bool, n)
		for part := range slices.Chunk(keys, n) {
			check(s.AddIfNewBatch(ctx, part, added))
		}
	}
}

// inModule times call on so many keys at a time, in a new filter of RedisBloom.
func inModule(rdb *redis.Client, l load, each int, call func(remoteFilter, [][]byte)) func() float64 {
	return func() float64 {
		f := inBloomModule(rdb, "bf", l.capacity)
		return spread(l.goroutines, l.keys, func(keys [][]byte) {
			for part := range slices.Chunk(keys, each) {
				call(f, part)
			}
		}, func() {})
	}
}

func moduleAdd(f remoteFilter, keys [][]byte) { f.add(keys) }

type remote = bloomsync.Remote[[]byte]

func inRemote(rdb *redis.Client, l load, each int, call func(*remote, [][]byte)) func() float64 {
	return func() (ns float64) {
		r := must(bloomsync.OpenRemote[[]byte](ctx, rdb, "remote", bloomsync.CreateIfMissing(uint64(l.capacity), 0.01, hashOptions()...)))
		ns = spread(l.goroutines, l.keys, func(keys [][]byte) {
			for part := range slices.Chunk(keys, each) {
				call(r, part)
			}
		}, func() { check(r.Close(ctx)) }) // which includes the last checkpoint
		check(bloomsync.Delete(ctx, rdb, "remote"))
		return ns
	}
}

type timing struct {
	name    string
	measure func() float64
}

// against prints a table of timings, with the first as their baseline.
func against(title string, timings ...timing) {
	var measures []func() float64
	for _, t := range timings {
		measures = append(measures, t.measure)
	}
	ns := race(measures...)
	table(title, "call", "ns a key", "speed ÷ the first")
	for i, t := range timings {
		row(t.name, figure(ns[i]), times(ns[0]/ns[i]))
	}
}

func needBloomModule(server *redistest.Server) {
	if !hasBloomModule(server) {
		panic("this suite needs a server with the BF commands; name one in " + redistest.BinaryVariable)
	}
}

func writesSuite(server *redistest.Server, rdb *redis.Client) {
	needBloomModule(server)
	for _, goroutines := range []int{1, 8} {
		full, large := load{5e6, 5e6, goroutines}, load{int(*largeKeys), 5e6, goroutines}
		against(fmt.Sprintf("Writes, flushed, from %d goroutines", goroutines),
			timing{"BF.MADD of 1,000, capacity 5e6", inModule(rdb, load{5e6, 2e6, goroutines}, 1000, moduleAdd)},
			timing{"Shared.Add, capacity 5e6", writing(rdb, full, addSingly)},
			timing{"the same, with Grace(0)", writing(rdb, full, addSingly, bloomsync.Grace(0))},
			timing{"Shared.AddBatch, capacity 5e6", writing(rdb, full, addInBatch)},
			timing{fmt.Sprintf("Shared.Add, capacity %.0e", *largeKeys), writing(rdb, large, addSingly)},
			timing{"Shared.Add, capacity 1e5, filled once", writing(rdb, load{1e5, 1e5, goroutines}, addSingly)},
			timing{"Shared.Add, capacity 1e5, grown 50×", writing(rdb, load{1e5, 5e6, goroutines}, addSingly)},
			timing{"Shared.AddIfNewBatch of 1,000", writing(rdb, load{5e6, 1e6, goroutines}, claimBy(1000))},
			timing{"Shared.AddIfNewBatch of 100", writing(rdb, load{5e6, 2e5, goroutines}, claimBy(100))})
	}
}

func remoteSuite(server *redistest.Server, _ *redis.Client) {
	needBloomModule(server)
	rdb := redis.NewClient(&redis.Options{Addr: server.Addr, PoolSize: 64})
	defer func() { check(rdb.Close()) }()
	for _, l := range []load{{1e6, 3000, 1}, {1e6, 32_000, 64}, {int(*largeKeys), 32_000, 64}} {
		title := fmt.Sprintf("from %d goroutines, capacity %.0e", l.goroutines, float64(l.capacity))
		against("Lookups "+title,
			timing{"BF.EXISTS", inModule(rdb, l, 1, func(f remoteFilter, keys [][]byte) { f.test(keys, make([]bool, 1)) })},
			timing{"Remote.Test", inRemote(rdb, l, 1, func(r *remote, keys [][]byte) { must(r.Test(ctx, keys[0])) })})
		against("Writes "+title,
			timing{"BF.ADD", inModule(rdb, l, 1, moduleAdd)},
			timing{"Remote.Add", inRemote(rdb, l, 1, func(r *remote, keys [][]byte) { check(r.Add(ctx, keys[0])) })},
			timing{"Remote.AddIfNew", inRemote(rdb, l, 1, func(r *remote, keys [][]byte) { must(r.AddIfNew(ctx, keys[0])) })},
			timing{"Shared.AddIfNew", writing(rdb, l, claimBy(1))})
	}
}

func batchesSuite(server *redistest.Server, rdb *redis.Client) {
	needBloomModule(server)
	inGroup := func(capacity, keys, each int) func() float64 {
		return func() float64 {
			server.Do("flushall")
			g := must(group.New[[]byte](rdb, "seen", uint64(capacity), 0.01))
			return timed(keys, func() {
				for i := 0; i < keys; i += each {
					check(g.AddBatch(ctx, strconv.Itoa(i/capacity), manyKeys()[i:i+each]))
				}
			})
		}
	}
	addBatch := func(r *remote, keys [][]byte) { check(r.AddBatch(ctx, keys)) }
	against("Batches, with their checkpoints",
		timing{"BF.MADD of 1,000", inModule(rdb, load{1e6, 2e5, 1}, 1000, moduleAdd)},
		timing{"group.AddBatch of 1,000, members for 1,000", inGroup(1000, 1e5, 1000)},
		timing{"group.AddBatch of 1,000, members for 10,000", inGroup(1e4, 1e5, 1000)},
		timing{"group.AddBatch of 1,000, members for 100,000", inGroup(1e5, 1e5, 1000)},
		timing{"group.AddBatch of 100, members for 1,000", inGroup(1000, 2e4, 100)},
		timing{"Remote.AddBatch of 100,000, capacity 1e6", inRemote(rdb, load{1e6, 5e5, 1}, 1e5, addBatch)},
		timing{"Remote.AddBatch of 1,000, capacity 1e6", inRemote(rdb, load{1e6, 1e6, 1}, 1000, addBatch)},
		timing{"Remote.AddBatch of 1,000, capacity 1e7", inRemote(rdb, load{1e7, 2e6, 1}, 1000, addBatch)},
		timing{"Remote.AddBatch of 1,000, capacity 1e8", inRemote(rdb, load{1e8, 1e6, 1}, 1000, addBatch)},
		timing{"Shared.AddBatch, mirrored, capacity 1e7", writing(rdb, load{1e7, 2e6, 1}, addInBatch, bloomsync.Mirror())})
}
