package main

import (
	"errors"
	"flag"
	"fmt"
	"math"
	"os"
	"regexp"
	"runtime/debug"
	"slices"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

var hugeKeys = flag.Float64("huge", 2e9, "keys in the scale suite, which needs about 3 bytes of memory for each")

// urls makes URL-like keys. Each call spoils the keys of the last.
type urls struct {
	flat []byte
	keys [][]byte
}

func (u *urls) sequence(first, n int) [][]byte {
	u.flat, u.keys = slices.Grow(u.flat[:0], 80*n), u.keys[:0]
	for id := first; id < first+n; id++ {
		start := len(u.flat)
		u.flat = strconv.AppendInt(append(u.flat, "https://www.site"...), int64(id%9973), 10)
		u.flat = strconv.AppendInt(append(u.flat, ".example.com/articles/"...), int64(id), 10)
		u.keys = append(u.keys, u.flat[start:])
	}
	return u.keys
}

// through returns the ns a key that call takes on n keys from first, without their making.
func (u *urls) through(first, n int, call func(keys [][]byte)) (ns float64) {
	const step = 10_000
	for done := 0; done < n; done += step {
		keys := u.sequence(first+done, min(step, n-done))
		ns += timed(n, func() { call(keys) })
	}
	return ns
}

// peakMemory returns the most memory that this process has held since the last call.
func peakMemory() float64 {
	status, _ := os.ReadFile("/proc/self/status") // only Linux has it
	debug.FreeOSMemory()
	_ = os.WriteFile("/proc/self/clear_refs", []byte("5"), 0)
	if found := regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status); found != nil {
		return 1024 * must(strconv.ParseFloat(string(found[1]), 64))
	}
	return math.NaN()
}

func scaleSuite() {
	var u urls
	found := make([]bool, block)
	table("URL-like keys at 1%, ns a key", "keys", "MB", "AddBatch", "TestBatch", "Test", "one load")
	for _, n := range []int{1e7, 1e8, int(*hugeKeys) / 2} {
		f := must(bloomsync.New[[]byte](uint64(n), 0.01, hashOptions()...))
		add := u.through(0, n, f.AddBatch)
		batch := u.through(n-2e6, 4e6, func(keys [][]byte) { f.TestBatch(keys, found) })
		one := u.through(n-2e6, 4e6, func(keys [][]byte) { single(f, bytesOf).test(batchOf(keys), found) })
		row(fmt.Sprintf("%.0e", float64(n)), figure(float64(f.Stats().Bytes)/1e6), figure(add), figure(batch), figure(one), figure(oneLoad(f.Stats().Bytes)))
	}

	var program redistest.Program
	defer program.Close()
	cluster, n := redistest.StartCluster(&program, false), int(*hugeKeys)
	table(fmt.Sprintf("%.0e URL-like keys through a Cluster of three masters", *hugeKeys),
		"filter", "MB", "build s", "Replace s", "Open s", "peak memory ÷ filter: writer", "reader", "Redis", "slowest command", "measured rate", "false negatives in 1e7")
	for _, c := range []struct {
		name string
		make func() (*bloomsync.Filter[[]byte], error)
	}{
		{"1%", func() (*bloomsync.Filter[[]byte], error) {
			return bloomsync.New[[]byte](uint64(n), 0.01, hashOptions()...)
		}},
		{"2 bits a key", func() (*bloomsync.Filter[[]byte], error) { return bloomsync.NewSized[[]byte](uint64(n), uint64(n)/4) }},
	} {
		peakMemory()
		slowestCommand(cluster.Nodes...)
		f := must(c.make())
		size, build := float64(f.Stats().Bytes), u.through(0, n, f.AddBatch)*float64(n)/1e9
		save := timed(1e9, func() { check(bloomsync.Replace(ctx, cluster.Client(false), "huge", f)) })
		writer := peakMemory()
		peakMemory() // now that f has gone
		var s *shared
		open := timed(1e9, func() { s = must(bloomsync.Open[[]byte](ctx, cluster.Client(false), "huge")) })
		const asked = 10_000_000
		positives := func(first, n int) (total int) {
			u.through(first, n, func(keys [][]byte) {
				check(s.TestBatch(keys, found))
				total += count(found[:len(keys)])
			})
			return total
		}
		missed := asked
		for part := range 100 {
			missed -= positives(part*(n/100), asked/100)
		}
		rate, inRedis := float64(positives(n, asked))/asked, 0
		for _, node := range cluster.Nodes {
			inRedis += node.Number("memory", "used_memory")
		}
		row(c.name, figure(size/1e6), figure(build), figure(save), figure(open), figure(writer/size), figure(peakMemory()/size),
			figure(float64(inRedis)/size), slowestCommand(cluster.Nodes...), percent(rate), strconv.Itoa(missed))
		check(errors.Join(s.Close(ctx), bloomsync.Delete(ctx, cluster.Client(false), "huge")))
	}
}

func batchOf(keys [][]byte) batch { return batch{bytes: keys} }

func cpuSeconds(server *redistest.Server) float64 {
	return must(strconv.ParseFloat(server.Info("cpu", "used_cpu_sys"), 64)) + must(strconv.ParseFloat(server.Info("cpu", "used_cpu_user"), 64))
}

// replicasSuite measures what each follower costs Redis. Each has its own client.
func replicasSuite(server *redistest.Server, rdb *redis.Client) {
	table("One writer and its followers, all on these cores", "replicas", "million keys a second, seen by all", "Redis ns a key", "bytes out a key",
		"Redis µs a flushed single Add", "reloads")
	for _, n := range []int{1, 10, 50} {
		replicas := make([]*shared, n)
		for i := range replicas {
			replicas[i] = openShared(server.Client(), "followed", 5e6)
		}
		writer := replicas[0]
		everywhere := func() {
			check(writer.Flush(ctx))
			for _, s := range replicas {
				check(s.Sync(ctx))
			}
		}
		const keys, singles = 20 * block, 300
		cpu, out := cpuSeconds(server), server.Number("stats", "total_net_output_bytes")
		ns := timed(keys, func() {
			for range keys / block {
				check(writer.AddBatch(ctx, fresh(block)))
			}
			everywhere()
		})
		perKey, bytesOut := (cpuSeconds(server)-cpu)*1e9/keys, float64(server.Number("stats", "total_net_output_bytes")-out)/keys
		time.Sleep(4 * time.Second) // past the idle checkpoint
		cpu = cpuSeconds(server)
		for range singles {
			check(errors.Join(writer.Add(ctx, fresh(1)[0]), writer.Flush(ctx)))
			time.Sleep(10 * time.Millisecond)
		}
		perEntry, reloads := (cpuSeconds(server)-cpu)*1e6/singles, uint64(0)
		for _, s := range replicas {
			reloads += s.Status().Reloads
			check(s.Close(ctx))
		}
		row(strconv.Itoa(n), figure(1000/ns), figure(perKey), figure(bytesOut), figure(perEntry), fmt.Sprint(reloads))
		check(bloomsync.Delete(ctx, rdb, "followed"))
	}
}
