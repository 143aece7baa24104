package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/redis/go-redis/v9"
	"github.com/zeebo/xxh3"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// The usual Redis filters, sized by the classic formula for 1%.

const classicProbes = 7

func classicBits(keys int) uint64 { return uint64(float64(keys) * 9.586) }

func positions(key []byte, bits uint64) []any {
	h := xxh3.Hash128(key)
	list := make([]any, classicProbes)
	for i := range list {
		list[i] = int64((h.Lo + uint64(i)*h.Hi) % bits)
	}
	return list
}

// remoteFilter takes a batch of any length in one round trip.
type remoteFilter struct {
	name string
	add  func(keys [][]byte)
	test func(keys [][]byte, found []bool)
}

// perPosition sends one command for each position.
func perPosition(rdb *redis.Client, name string, bits uint64, add, test func(position any) []any) remoteFilter {
	send := func(keys [][]byte, command func(any) []any) []redis.Cmder {
		return must(rdb.Pipelined(ctx, func(p redis.Pipeliner) error {
			for _, key := range keys {
				for _, position := range positions(key, bits) {
					p.Do(ctx, command(position)...)
				}
			}
			return nil
		}))
	}
	return remoteFilter{name, func(keys [][]byte) { send(keys, add) }, func(keys [][]byte, found []bool) {
		for i, replies := range slices.Collect(slices.Chunk(send(keys, test), classicProbes)) {
			found[i] = !slices.ContainsFunc(replies, func(reply redis.Cmder) bool { return !must(reply.(*redis.Cmd).Bool()) })
		}
	}}
}

var (
	luaAdd  = redis.NewScript(`for i = 1, #ARGV do redis.call('SETBIT', KEYS[1], ARGV[i], '1') end return 0`)
	luaTest = redis.NewScript(`
		local found = {}
		for first = 1, #ARGV, 7 do
			local bit = 1
			for i = first, first + 6 do
				bit = redis.call('GETBIT', KEYS[1], ARGV[i])
				if bit == 0 then break end
			end
			found[#found + 1] = bit
		end
		return found`)
)

func inLua(rdb *redis.Client, key string, bits uint64) remoteFilter {
	run := func(script *redis.Script, keys [][]byte) *redis.Cmd {
		var args []any
		for _, k := range keys {
			args = append(args, positions(k, bits)...)
		}
		return script.Run(ctx, rdb, []string{key}, args...)
	}
	return remoteFilter{
		"bitmap, in one Lua script",
		func(keys [][]byte) { check(run(luaAdd, keys).Err()) },
		func(keys [][]byte, found []bool) { copy(found, must(run(luaTest, keys).BoolSlice())) },
	}
}

func hasBloomModule(server *redistest.Server) bool {
	return server.Admin.BFExists(ctx, "none", "key").Err() == nil
}

func asArgs(keys [][]byte) []any {
	args := make([]any, len(keys))
	for i, key := range keys {
		args[i] = key
	}
	return args
}

func inBloomModule(rdb *redis.Client, key string, capacity int) remoteFilter {
	check(errors.Join(rdb.Del(ctx, key).Err(), rdb.BFReserve(ctx, key, 0.01, int64(capacity)).Err()))
	return remoteFilter{"BF.ADD, BF.MADD, BF.EXISTS, BF.MEXISTS", func(keys [][]byte) {
		if len(keys) == 1 {
			check(rdb.BFAdd(ctx, key, keys[0]).Err())
		} else {
			check(rdb.BFMAdd(ctx, key, asArgs(keys)...).Err())
		}
	}, func(keys [][]byte, found []bool) {
		if len(keys) == 1 {
			found[0] = must(rdb.BFExists(ctx, key, keys[0]).Result())
		} else {
			copy(found, must(rdb.BFMExists(ctx, key, asArgs(keys)...).Result()))
		}
	}}
}

func homemadeSuite(server *redistest.Server, rdb *redis.Client) {
	const keys, singles = 1_000_000, 5000
	bits := classicBits(keys)
	makers := []func() remoteFilter{
		func() remoteFilter {
			return perPosition(rdb, "Set of positions", bits, func(p any) []any { return []any{"sadd", "f", p} }, func(p any) []any { return []any{"sismember", "f", p} })
		},
		func() remoteFilter {
			return perPosition(rdb, "bitmap, SETBIT and GETBIT", bits, func(p any) []any { return []any{"setbit", "f", p, 1} }, func(p any) []any { return []any{"getbit", "f", p} })
		},
		func() remoteFilter { return inLua(rdb, "f", bits) },
		func() remoteFilter {
			r := must(bloomsync.OpenRemote[[]byte](ctx, rdb, "f", bloomsync.CreateIfMissing(keys, 0.01, hashOptions()...)))
			return remoteFilter{"bloomsync Remote", func(k [][]byte) { check(r.AddBatch(ctx, k)) }, func(k [][]byte, found []bool) { check(r.TestBatch(ctx, k, found)) }}
		},
	}
	if hasBloomModule(server) {
		makers = append(makers, func() remoteFilter { return inBloomModule(rdb, "f", keys) })
	}
	var s *shared
	makers = append(makers, func() remoteFilter {
		s = openShared(rdb, "f", keys)
		return remoteFilter{"bloomsync Shared, flushing each call", func(k [][]byte) { check(errors.Join(s.AddBatch(ctx, k), s.Flush(ctx))) }, func(k [][]byte, found []bool) {
			if len(k) == 1 {
				found[0] = must(s.Test(k[0]))
			} else {
				check(s.TestBatch(k, found))
			}
		}}
	})

	table(fmt.Sprintf("%d keys at 1%%, ns a key, each call one round trip", keys),
		"filter", "test", "test, batch of 1,000", "add", "add, batch of 1,000", "Redis memory, MB", "measured rate")
	for _, makeFilter := range makers {
		server.Do("flushall")
		f, maker, found := makeFilter(), newKeyMaker(uneven), make([]bool, block)
		by := func(n int, keys [][]byte, call func([][]byte, []bool)) float64 {
			return timed(len(keys), func() {
				for i := 0; i < len(keys); i += n {
					call(keys[i:i+n], found[i:])
				}
			})
		}
		add := func(keys [][]byte, _ []bool) { f.add(keys) }
		addOne, addMany := by(1, maker.sequence(0, singles).bytes, add), []float64{}
		for first := singles; first < keys; first += block {
			addMany = append(addMany, by(1000, maker.sequence(first, keys).bytes, add))
		}
		if by(1000, maker.sequence(0, block).bytes, f.test); count(found) != block {
			panic(f.name + " has lost keys")
		}
		t := race(func() float64 { return by(1, maker.lookups(keys).bytes[:singles], f.test) },
			func() float64 { return by(1000, maker.lookups(keys).bytes[:4*singles], f.test) })
		by(1000, maker.sequence(absent, 2*absent).bytes, f.test)
		if s != nil {
			check(s.Close(ctx))
		}
		row(f.name, figure(t[0]), figure(t[1]), figure(addOne), figure(median(addMany)), figure(float64(server.KeyMemory("*"))/1e6), percent(float64(count(found))/block))
	}
}
