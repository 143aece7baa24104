package main

import (
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sys/unix"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

type shared = bloomsync.Shared[[]byte]

func openShared(rdb redis.UniversalClient, name string, capacity int, opts ...bloomsync.OpenOption) *shared {
	return must(bloomsync.Open[[]byte](ctx, rdb, name, append(opts, bloomsync.CreateIfMissing(uint64(capacity), 0.01, hashOptions()...))...))
}

// fresh makes keys that no earlier call has.
var fresh = func() func(n int) [][]byte {
	maker, next := newKeyMaker(uneven), 2*absent
	return func(n int) [][]byte {
		next += n
		return maker.sequence(next-n, next).bytes
	}
}()

//go:noinline
func testLoop(s *shared) func(batch, []bool) {
	return func(b batch, found []bool) {
		for i, key := range b.bytes {
			found[i], _ = s.Test(key)
		}
	}
}

// lookingUp times test on fresh random lookups.
func lookingUp(held int, test func(batch, []bool)) func() float64 {
	maker, found := newKeyMaker(uneven), make([]bool, block)
	return func() float64 {
		var samples []float64
		for range 10 {
			b := maker.lookups(held)
			samples = append(samples, timed(block, func() { test(b, found) }))
		}
		return median(samples)
	}
}

func lookupsSuite(_ *redistest.Server, rdb *redis.Client) {
	table("Lookups, ns a key", "keys", "Filter.Test", "Shared.Test", "speed ÷ Filter", "Shared.TestBatch", "Remote.Test", "÷ Shared.Test", "Remote.TestBatch of 1,000")
	for _, keys := range []int{1e5, int(*largeKeys)} {
		f := filled(keys, keys)
		check(bloomsync.Replace(ctx, rdb, "read", f, bloomsync.Mirror()))
		s, r := openShared(rdb, "read", keys), must(bloomsync.OpenRemote[[]byte](ctx, rdb, "read"))
		found := make([]bool, 1000)
		t := race(lookingUp(keys, single(f, bytesOf).test), lookingUp(keys, testLoop(s)),
			lookingUp(keys, func(b batch, found []bool) { check(s.TestBatch(b.bytes, found)) }),
			func() float64 {
				return timed(2000, func() {
					for _, key := range fresh(2000) {
						must(r.Test(ctx, key))
					}
				})
			}, func() float64 { return timed(1000, func() { check(r.TestBatch(ctx, fresh(1000), found)) }) })
		row(fmt.Sprintf("%.0e", float64(keys)), figure(t[0]), figure(t[1]), figure(t[0]/t[1]), figure(t[2]), figure(t[3]), times(t[3]/t[1]), figure(t[4]))
		check(errors.Join(s.Close(ctx), bloomsync.Delete(ctx, rdb, "read")))
	}
}

// latencySuite times Add in one replica to Test in another, each with its own client.
func latencySuite(server *redistest.Server, _ *redis.Client) {
	table("Add to Test in another replica", "other writes", "p50 ms", "p99 ms")
	for _, load := range []struct {
		name      string
		perMillis int
	}{{"none", 0}, {"1 million a second", 1000}, {"5 million a second", 5000}} {
		a, b := openShared(server.Client(), "seen", 1e8), openShared(server.Client(), "seen", 1e8)
		stop := sustain(a, load.perMillis)
		var samples []float64
		for i := range 2000 {
			time.Sleep(time.Millisecond)
			key := []byte("probe" + strconv.Itoa(i))
			if must(b.Test(key)) {
				continue
			}
			samples = append(samples, timed(1e6, func() {
				// Spinning would take one of the cores that the replicas and Redis need.
				for check(a.Add(ctx, key)); !must(b.Test(key)); {
					nap()
				}
			}))
		}
		stop()
		row(load.name, figure(median(samples)), figure(percentile(samples, 0.99)))
		check(errors.Join(a.Close(ctx), b.Close(ctx), bloomsync.Delete(ctx, server.Admin, "seen")))
	}
}

// nap sleeps for tens of microseconds, where time.Sleep takes a millisecond.
func nap() {
	runtime.Gosched()
	_, _ = unix.Select(0, nil, nil, nil, &unix.Timeval{Usec: 10}) // an interrupted nap is as good
}

// sustain adds perMillis keys each millisecond until it is stopped.
func sustain(s *shared, perMillis int) (stop func()) {
	var (
		stopped atomic.Bool
		done    sync.WaitGroup
	)
	done.Go(func() {
		for start, sent := time.Now(), 0; !stopped.Load(); time.Sleep(time.Millisecond) {
			due := min(block, int(time.Since(start).Milliseconds())*perMillis-sent)
			check(s.AddBatch(ctx, fresh(due)))
			sent += due
		}
	})
	return func() {
		stopped.Store(true)
		done.Wait()
	}
}

func commands(server *redistest.Server) float64 {
	return float64(server.Number("stats", "total_commands_processed"))
}

func costSuite(server *redistest.Server, rdb *redis.Client) {
	table("Cost to Redis, with the commands inside scripts counted", "capacity", "peak memory while filling ÷ filter", "at rest", "and for an hour, recent keys", "idle commands a second", "slowest command")
	for _, capacity := range []int{1e6, 1e7, int(*largeKeys)} {
		server.Do("flushall")
		slowestCommand(server)
		s, peak := openShared(rdb, "cost", capacity), 0
		base := server.Number("memory", "used_memory") - int(server.KeyMemory("*"))
		fill(capacity, func(b batch) {
			check(s.AddBatch(ctx, b.bytes))
			peak = max(peak, server.Number("memory", "used_memory")-base)
		})
		check(s.Flush(ctx))
		time.Sleep(5 * time.Second)
		size, slowest, before := float64(s.Stats().Bytes), slowestCommand(server), commands(server)
		const idle = 20
		time.Sleep(idle * time.Second)
		recent := server.KeyMemory("*:recent*")
		perSecond := (commands(server) - before) / idle
		row(fmt.Sprintf("%.0e", float64(capacity)), figure(float64(peak)/size), figure(float64(server.KeyMemory("*")-recent)/size), figure(float64(recent)/size), figure(perSecond), slowest)
		check(s.Close(ctx))
	}
}
