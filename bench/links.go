package main

import (
	"context"
	"strconv"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// linksSuite has replicas read through a proxy that limits the speed of replies.
func linksSuite(server *redistest.Server, rdb *redis.Client) {
	const name, capacity = "far", 23_000_000
	var program redistest.Program
	defer program.Close()
	proxy := server.Proxy()
	client := func() *redis.Client { return redistest.NewClient(&program, &redis.Options{Addr: proxy.Addr}) }
	f := filled(capacity, capacity/2)
	check(bloomsync.Save(ctx, rdb, name, f))
	follower := must(bloomsync.Open[[]byte](ctx, client(), name))
	proxy.Throttle(8e6)

	table("A replica of 30 MB that flushes a key every 50 ms, on a link of 8 MB/s", "event", "s until it has the result", "MB read", "slowest Flush, ms")
	during := func(event string, cause func()) {
		running, stop := context.WithCancel(ctx)
		var (
			flushing sync.WaitGroup
			slowest  float64
		)
		flushing.Go(func() {
			for ; running.Err() == nil; time.Sleep(50 * time.Millisecond) {
				check(follower.Add(ctx, []byte(time.Now().String())))
				slowest = max(slowest, timed(1e6, func() { check(follower.Flush(ctx)) }))
			}
		})
		before := proxy.Replied()
		seconds := timed(1e9, func() { cause(); check(follower.Sync(ctx)) })
		stop()
		flushing.Wait()
		row(event, figure(seconds), figure(float64(proxy.Replied()-before)/1e6), figure(slowest))
	}
	during("Save with 5 new keys", func() { f.AddBatch(fresh(5)); check(bloomsync.Save(ctx, rdb, name, f)) })
	during("Replace", func() { check(bloomsync.Replace(ctx, rdb, name, f)) })
	during("its own Rebuild", func() {
		check(follower.Rebuild(ctx, func(_ context.Context, add func([]byte)) error {
			fill(capacity/2, func(b batch) {
				for _, key := range b.bytes {
					add(key)
				}
			})
			return nil
		}, bloomsync.Grace(0)))
	})
	check(follower.Close(ctx))

	small := filled(3_800_000, 1000)
	check(bloomsync.Replace(ctx, rdb, name, small))
	const openers, rate = 30, 7e6
	proxy.Throttle(rate)
	seconds := timed(1e9, func() {
		var opening sync.WaitGroup
		for range openers {
			own := client()
			opening.Go(func() { check(must(bloomsync.Open[[]byte](ctx, own, name)).Close(ctx)) })
		}
		opening.Wait()
	})
	table("Processes that open one filter of 5 MB together, over one link of 7 MB/s", "processes", "s until all are open", "÷ the link's least")
	row(strconv.Itoa(openers), figure(seconds), figure(seconds*rate/float64(openers*small.Stats().Bytes)))
}
