package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func rebuildSuite(_ *redistest.Server, rdb *redis.Client) {
	for _, n := range []int{1e6, 5e6} {
		s, keys := openShared(rdb, "rebuilt", n), manyKeys()[:n]
		from := func(goroutines int) func() float64 {
			return func() float64 {
				return timed(n, func() {
					check(s.Rebuild(ctx, func(_ context.Context, add func([]byte)) error {
						spread(goroutines, n, func(keys [][]byte) {
							for _, key := range keys {
								add(key)
							}
						}, func() {})
						return nil
					}, bloomsync.Grace(0)))
				})
			}
		}
		against(fmt.Sprintf("Filling a filter with %.0e keys", float64(n)),
			timing{"New and Filter.AddBatch", func() float64 {
				return timed(n, func() { must(bloomsync.New[[]byte](uint64(n), 0.01, hashOptions()...)).AddBatch(keys) })
			}},
			timing{"Rebuild, whole call", from(1)}, timing{"the same, with a source of 8 goroutines", from(8)})
		check(errors.Join(s.Close(ctx), bloomsync.Delete(ctx, rdb, "rebuilt")))
	}
}

// windowed returns a filter with keys in each of its five periods. It stays so for 14 s.
func windowed(keys int) *bloomsync.Filter[[]byte] {
	const window, period = time.Minute, time.Minute * 26 / 100
	f, maker := must(bloomsync.New[[]byte](uint64(keys)*4/5, 0.01, append(hashOptions(), bloomsync.Window(window))...)), newKeyMaker(uneven)
	for part := range 5 {
		time.Sleep(period - time.Duration(time.Now().UnixNano())%period + time.Second)
		for first := part * keys / 5; first < (part+1)*keys/5; first += block {
			f.AddBatch(maker.sequence(first, (part+1)*keys/5).bytes)
		}
	}
	return f
}

func layersSuite() {
	table("Filters of several layers, ns a key", "filter", "layers", "Test", "÷ one layer", "TestBatch", "÷ one layer", "bits/key", "rate by Stats")
	sizes := []int{1e5, int(*largeKeys) / 2}
	windows := make([]*bloomsync.Filter[[]byte], len(sizes))
	plain, grown := slices.Clone(windows), slices.Clone(windows)
	for i, keys := range sizes {
		plain[i], grown[i] = filled(keys, keys), filled(keys/100, keys)
	}
	var filling sync.WaitGroup
	for i, keys := range sizes {
		filling.Go(func() { windows[i] = windowed(keys) })
	}
	filling.Wait()
	for i, keys := range sizes {
		var measures []func() float64
		filters := []*bloomsync.Filter[[]byte]{plain[i], windows[i], grown[i]}
		for _, f := range filters {
			measures = append(measures, lookingUp(keys, single(f, bytesOf).test), lookingUp(keys, batched(f, bytesOf).test))
		}
		t := race(measures...)
		for j, kind := range []string{"at capacity", "windowed", "grown 100×"} {
			stats := filters[j].Stats()
			row(fmt.Sprintf("%.0e keys, %s", float64(keys), kind), strconv.Itoa(stats.Layers), figure(t[2*j]), figure(t[2*j]/t[0]),
				figure(t[2*j+1]), figure(t[2*j+1]/t[1]), figure(8*float64(stats.Bytes)/float64(keys)), percent(stats.FalsePositiveRate))
		}
	}
}

func guardSuite(server *redistest.Server, rdb *redis.Client) {
	s := openShared(rdb, "guarded", 1e6)
	table("Guard, asked for absent keys", "mode", "goroutines", "ns a request, all together", "requests a Redis command, with those inside scripts")
	for _, c := range []struct {
		mode                 string
		goroutines, requests int
		opts                 []bloomsync.GuardOption
	}{{"confirming", 1, 5000, nil}, {"confirming", 1000, 500, nil}, {"TrustLocal", 1, 1e7, []bloomsync.GuardOption{bloomsync.TrustLocal()}}} {
		guard := bloomsync.NewGuard(s, func(context.Context, []byte) (int, error) { panic("an absent key was loaded") }, c.opts...)
		before, total := commands(server), c.goroutines*c.requests
		ns := timed(total, func() {
			var asking sync.WaitGroup
			for _, key := range fresh(c.goroutines) {
				asking.Go(func() {
					for range c.requests {
						_, _ = guard.Get(ctx, key) // the loader would panic
					}
				})
			}
			asking.Wait()
		})
		row(c.mode, strconv.Itoa(c.goroutines), figure(ns), figure(float64(total)/(commands(server)-before)))
	}
	check(s.Close(ctx))
}
