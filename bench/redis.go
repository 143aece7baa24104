package main

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"runtime/debug"
	"strconv"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

var ctx = context.Background()

// withServer runs a suite on a server of its own.
func withServer(suite func(*redistest.Server, *redis.Client)) func() {
	return func() {
		var program redistest.Program
		defer program.Close()
		server := redistest.Start(&program)
		fmt.Printf("\n%s %s on loopback\n", cmp.Or(server.Info("server", "server_name"), "redis"), cmp.Or(server.Info("server", "valkey_version"), server.Info("server", "redis_version")))
		suite(server, server.Client())
	}
}

// fill adds keys 0 to n-1.
func fill(n int, add func(batch)) {
	maker := newKeyMaker(uneven)
	for first := 0; first < n; first += block {
		add(maker.sequence(first, n))
	}
}

func filled(capacity, n int) *bloomsync.Filter[[]byte] {
	f := must(bloomsync.New[[]byte](uint64(capacity), 0.01, hashOptions()...))
	fill(n, func(b batch) { f.AddBatch(b.bytes) })
	return f
}

func allocatedBy(run func()) float64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	run()
	runtime.ReadMemStats(&after)
	return float64(after.TotalAlloc - before.TotalAlloc)
}

// slowestCommand returns the longest that one command has held servers since the last call.
func slowestCommand(servers ...*redistest.Server) string {
	slowest := redis.SlowLog{Args: []string{"none over 0.5 ms"}}
	for _, server := range servers {
		for _, entry := range must(server.Admin.SlowLogGet(ctx, -1).Result()) {
			if entry.Duration > slowest.Duration && entry.Args[0] != "flushall" {
				slowest = entry
			}
		}
		server.Configure("slowlog-log-slower-than", 500, "slowlog-max-len", 100_000)
		server.Do("slowlog", "reset")
	}
	return fmt.Sprintf("%.1f ms (%s)", slowest.Duration.Seconds()*1000, slowest.Args[0])
}

func snapshotSuite(server *redistest.Server, rdb *redis.Client) {
	const keys, chunk, perTrip = 76_000_000, 256<<10 - 64, 16
	f := filled(keys, keys)
	plain := must(f.MarshalBinary())
	inChunks := func(queue func(p redis.Pipeliner, key string, part []byte)) {
		for first := 0; first*chunk < len(plain); first += perTrip {
			must(rdb.Pipelined(ctx, func(p redis.Pipeliner) error {
				for i := first; i < first+perTrip && i*chunk < len(plain); i++ {
					queue(p, "plain:"+strconv.Itoa(i), plain[i*chunk:min(len(plain), (i+1)*chunk)])
				}
				return nil
			}))
		}
	}
	set := func() { inChunks(func(p redis.Pipeliner, key string, part []byte) { p.Set(ctx, key, part, 0) }) }
	get := func() { inChunks(func(p redis.Pipeliner, key string, _ []byte) { p.Get(ctx, key) }) }
	save := func() { check(bloomsync.Save(ctx, rdb, "f", f)) }
	load := func() { must(bloomsync.Load[[]byte](ctx, rdb, "f")) }
	replace := func() { check(bloomsync.Replace(ctx, rdb, "f", f)) }
	ms := func(flush bool, run func()) func() float64 {
		return func() float64 {
			if flush {
				server.Do("flushall")
			}
			debug.FreeOSMemory()
			return timed(1e6, run)
		}
	}
	slowestCommand(server)
	t := race(ms(true, set), ms(false, get), ms(true, save), ms(false, save), ms(false, replace), ms(false, load))
	slowest := slowestCommand(server)
	size := float64(f.Stats().Bytes)
	table(fmt.Sprintf("A full filter of %.0f MB", size/1e6), "operation", "ms", "speed ÷ plain", "allocated ÷ filter")
	row("plain pipelined SET", figure(t[0]), "1", "")
	row("plain pipelined GET", figure(t[1]), "1", "")
	row("Save, to a new name", figure(t[2]), figure(t[0]/t[2]), "")
	row("Save, merging", figure(t[3]), figure(t[0]/t[3]), figure(allocatedBy(save)/size))
	row("Replace", figure(t[4]), figure(t[0]/t[4]), figure(allocatedBy(replace)/size))
	row("Load", figure(t[5]), figure(t[1]/t[5]), figure(allocatedBy(load)/size))
	fmt.Printf("\nSlowest command: %s. Redis memory: %.3f× the filter.\n", slowest, float64(server.KeyMemory("*"))/size)
}
