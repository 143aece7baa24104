package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"runtime/debug"
	"slices"

	"github.com/dgryski/go-metro"
	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/redistest"
	"github.com/bloomsync/bloomsync/internal/words"
)

// The sweep holds each operation against what the hardware allows.

func hashAlone() float64 {
	keys := fresh(block)
	return timed(block, func() {
		var sum uint64
		for _, key := range keys {
			sum += metro.Hash64(key, 0)
		}
		runtime.KeepAlive(sum)
	})
}

// oneLoad times loads that each wait for the last, from memory laid out as a filter's is.
func oneLoad(size uint64) float64 {
	memory := must(words.New(size))
	lines := uint64(len(memory) / 8)
	order := rand.Perm(int(lines))
	for i, line := range order {
		memory[8*line].Store(uint64(8 * order[(i+1)%len(order)]))
	}
	at := uint64(0)
	return race(repeated(block, func() { at = memory[at].Load() }))[0]
}

// keyCalls returns the ns a key of each call, in a filter that is nearly at capacity.
func keyCalls[K bloomsync.Key](capacity int, keysOf func(batch) []K) (cells []string) {
	maker, found := newKeyMaker(uneven), make([]bool, block)
	// Small filters are refilled for each timing, and large ones topped up.
	step := min(block, capacity/5)
	held := capacity - step
	if added := 5 * step * *rounds; capacity > 10*added {
		held = capacity - added
	}
	base := must(bloomsync.New[K](uint64(capacity), 0.01, hashOptions()...))
	fill(held, func(b batch) { base.AddBatch(keysOf(b)) })
	f, next := base, held
	adding := func(add func(keys []K)) func() float64 {
		return func() float64 {
			if held+step == capacity {
				f, next = must(base.Clone()), held
			}
			keys := keysOf(maker.sequence(next, next+step))
			next += step
			return timed(step, func() { add(keys) })
		}
	}
	for _, ns := range race(lookingUp(held, single(base, keysOf).test), lookingUp(held, batched(base, keysOf).test),
		adding(func(keys []K) {
			for _, key := range keys {
				f.Add(key)
			}
		}), adding(func(keys []K) { f.AddBatch(keys) }), adding(func(keys []K) { f.AddAll(slices.Values(keys)) }),
		adding(func(keys []K) {
			for i, key := range keys {
				found[i] = f.AddIfNew(key)
			}
		}), adding(func(keys []K) { f.AddIfNewBatch(keys, found) })) {
		cells = append(cells, figure(ns))
	}
	return cells
}

func smallIDsOf(b batch) []uint32 { return b.smallIDs }

func sweepSuite(_ *redistest.Server, rdb *redis.Client) {
	sizes := sizes()
	table("Calls on keys, ns a key", "keys", "Test", "TestBatch", "Add", "AddBatch", "AddAll", "AddIfNew", "AddIfNewBatch", "go-metro alone", "one load")
	for _, n := range sizes {
		limits := []string{figure(race(hashAlone)[0]), figure(oneLoad(must(bloomsync.SizeFor(uint64(n), 0.01))))}
		for i, cells := range [][]string{keyCalls(n, bytesOf), keyCalls(n, textsOf), keyCalls(n, idsOf), keyCalls(n, smallIDsOf)} {
			row(slices.Concat([]string{fmt.Sprintf("%.0e %s", float64(n), []string{"[]byte", "string", "uint64", "uint32"}[i])}, cells, limits)...)
		}
	}

	names := []string{"copy of the bytes", "New", "Clone", "Union", "Intersect", "Reset", "Stats", "WriteTo", "Read", "MarshalBinary"}
	table("Calls on whole filters, µs (and ÷ the copy)", append([]string{"keys"}, names...)...)
	for _, n := range sizes {
		cells, t := []string{fmt.Sprintf("%.0e", float64(n))}, wholeCalls(n)
		for _, ns := range t {
			cells = append(cells, fmt.Sprintf("%s (%s)", figure(ns/1000), figure(ns/t[0])))
		}
		row(cells...)
	}
	roundTripCalls(rdb)
}

func wholeCalls(n int) []float64 {
	f, other := filled(n, n/2), must(bloomsync.New[[]byte](uint64(n), 0.01, hashOptions()...))
	for left := n / 2; left > 0; left -= block {
		other.AddBatch(fresh(min(left, block)))
	}
	file := must(f.MarshalBinary())
	target := bytes.Clone(file)
	onClone := func(run func(clone *bloomsync.Filter[[]byte])) func() float64 {
		return func() float64 {
			debug.FreeOSMemory() // so that every call that allocates pays for its pages
			clone := must(f.Clone())
			return timed(1, func() { run(clone) })
		}
	}
	alone := func(run func()) func() float64 { return onClone(func(*bloomsync.Filter[[]byte]) { run() }) }
	return race(alone(func() { copy(target, file) }),
		alone(func() { must(bloomsync.New[[]byte](uint64(n), 0.01, hashOptions()...)) }),
		alone(func() { must(f.Clone()) }),
		onClone(func(clone *bloomsync.Filter[[]byte]) { check(clone.Union(other)) }),
		onClone(func(clone *bloomsync.Filter[[]byte]) { check(clone.Intersect(other)) }),
		onClone((*bloomsync.Filter[[]byte]).Reset),
		alone(func() { f.Stats() }),
		alone(func() { must(f.WriteTo(io.Discard)) }),
		alone(func() { must(bloomsync.Read[[]byte](bytes.NewReader(file))) }),
		alone(func() { must(f.MarshalBinary()) }))
}

func roundTripCalls(rdb *redis.Client) {
	s, r := openShared(rdb, "shared", 1e7), must(bloomsync.OpenRemote[[]byte](ctx, rdb, "remote", bloomsync.CreateIfMissing(1e7, 0.01, hashOptions()...)))
	nothing, guard := func(context.Context) error { return nil }, bloomsync.NewGuard[[]byte, int](s, nil)
	key := func() []byte { return fresh(1)[0] }
	calls := []struct {
		name string
		run  func()
	}{
		{"PING", func() { check(rdb.Ping(ctx).Err()) }},
		{"Shared.Sync", func() { check(s.Sync(ctx)) }},
		{"Shared.TestFresh, absent", func() { must(s.TestFresh(ctx, key())) }},
		{"Shared.Add and Flush", func() { check(errors.Join(s.Add(ctx, key()), s.Flush(ctx))) }},
		{"Shared.AddIfNew", func() { must(s.AddIfNew(ctx, key())) }},
		{"Shared.Once, new key", func() { must(s.Once(ctx, key(), nothing)) }},
		{"Guard.Insert", func() { check(guard.Insert(ctx, key(), nothing)) }},
		{"Shared.Status", func() { s.Status() }},
		{"Remote.Test", func() { must(r.Test(ctx, key())) }},
		{"Remote.Add", func() { check(r.Add(ctx, key())) }},
		{"Remote.AddIfNew", func() { must(r.AddIfNew(ctx, key())) }},
		{"Remote.Once, new key", func() { must(r.Once(ctx, key(), nothing)) }},
		{"OpenRemote", func() { must(bloomsync.OpenRemote[[]byte](ctx, rdb, "remote")) }},
	}
	var measures []func() float64
	for _, call := range calls {
		measures = append(measures, repeated(1000, call.run))
	}
	t := race(measures...)
	table("Calls that ask Redis, on filters for 1e7 keys", "call", "µs", "÷ one round trip")
	for i, call := range calls {
		row(call.name, figure(t[i]/1000), figure(t[i]/t[0]))
	}
	check(errors.Join(s.Close(ctx), r.Close(ctx)))
}
