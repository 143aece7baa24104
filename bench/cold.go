package main

import (
	"errors"
	"runtime"
	"strconv"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func measureLiveHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the second empties the pools
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// coldSuite times a new Remote up to its first answer, and measures the heap that it then keeps.
func coldSuite(_ *redistest.Server, rdb *redis.Client) {
	const handleCount = 20
	table("A new Remote on a filter for 1e7 keys", "keys in the log's tail", "keys an entry", "OpenRemote and Test, µs", "kB kept")
	for _, tail := range []struct{ keyCount, entryKeys int }{{0, 1}, {5000, 1}, {100_000, 1000}, {500_000, 10_000}} {
		// The filter is not mirrored, so that its tail stays as a busy mirrored one's would be.
		writer := must(bloomsync.OpenRemote[[]byte](ctx, rdb, "cold", bloomsync.CreateIfMissing(1e7, 0.01, hashOptions()...), bloomsync.AllowUnmirrored()))
		for range tail.keyCount / tail.entryKeys {
			check(writer.AddBatch(ctx, fresh(tail.entryKeys)))
		}
		key, handles, samples, before := fresh(1)[0], make([]*remote, handleCount), make([]float64, handleCount), measureLiveHeap()
		for i := range handles {
			samples[i] = timed(1000, func() {
				handles[i] = must(bloomsync.OpenRemote[[]byte](ctx, rdb, "cold"))
				must(handles[i].Test(ctx, key))
			})
		}
		row(strconv.Itoa(tail.keyCount), strconv.Itoa(tail.entryKeys), figure(median(samples)), figure((measureLiveHeap()-before)/handleCount/1000))
		runtime.KeepAlive(handles)
		check(errors.Join(writer.Close(ctx), bloomsync.Delete(ctx, rdb, "cold")))
	}
}
