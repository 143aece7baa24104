package main

import (
	"fmt"
	"slices"

	"github.com/bits-and-blooms/bloom/v3"
	unsure "github.com/nalgeon/unsure/bloom"
	parquet "github.com/parquet-go/parquet-go/bloom"
	"github.com/zeebo/xxh3"

	"github.com/bloomsync/bloomsync"
)

// instance is an empty filter. Its loops are its own, so that no indirect call
// is timed for each key. Functions that return such loops are go:noinline: the
// compiler does not inline calls within a closure that it has itself inlined.
type instance struct {
	bytes uint64
	add   func(batch)
	test  func(keys batch, found []bool)
}

type contestant struct {
	name       string
	goroutines int
	make       func(capacity int, rate float64) instance
}

func (c contestant) from(goroutines int) contestant {
	return contestant{fmt.Sprintf("%s, %d goroutines", c.name, goroutines), goroutines, c.make}
}

// A file that is kept outside this module can append to these in its init:
// thread-safe filters, and any others, for text keys and for integers.
var safePeers, otherPeers, integerPeers []contestant

func bytesOf(b batch) [][]byte    { return b.bytes }
func textsOf(b batch) []string    { return b.texts }
func arraysOf(b batch) [][16]byte { return b.arrays }
func idsOf(b batch) []uint64      { return b.ids }

//go:noinline
func single[K bloomsync.Key](f *bloomsync.Filter[K], keysOf func(batch) []K) instance {
	return instance{f.Stats().Bytes, func(b batch) {
		for _, key := range keysOf(b) {
			f.Add(key)
		}
	}, func(b batch, found []bool) {
		for i, key := range keysOf(b) {
			found[i] = f.Test(key)
		}
	}}
}

func batched[K bloomsync.Key](f *bloomsync.Filter[K], keysOf func(batch) []K) instance {
	return instance{
		f.Stats().Bytes,
		func(b batch) { f.AddBatch(keysOf(b)) },
		func(b batch, found []bool) { f.TestBatch(keysOf(b), found) },
	}
}

func ours[K bloomsync.Key](name string, keysOf func(batch) []K, calls func(*bloomsync.Filter[K], func(batch) []K) instance, opts ...bloomsync.FilterOption) contestant {
	return contestant{name, 1, func(capacity int, rate float64) instance {
		return calls(must(bloomsync.New[K](uint64(capacity), rate, opts...)), keysOf)
	}}
}

var bitsAndBlooms = contestant{"bits-and-blooms/bloom (not thread-safe)", 1, func(capacity int, rate float64) instance {
	f := bloom.NewWithEstimates(uint(capacity), rate)
	return instance{uint64(f.Cap() / 8), func(b batch) {
		for _, key := range b.bytes {
			f.Add(key)
		}
	}, func(b batch, found []bool) {
		for i, key := range b.bytes {
			found[i] = f.Test(key)
		}
	}}
}}

// parquetWith gives the filter as many bytes as bloomsync takes.
//
//go:noinline
func parquetWith(name string, add func(parquet.SplitBlockFilter, [][]byte)) contestant {
	return contestant{name, 1, func(capacity int, rate float64) instance {
		bytes := must(bloomsync.SizeFor(uint64(capacity), rate))
		f := make(parquet.SplitBlockFilter, bytes/parquet.BlockSize)
		return instance{bytes, func(b batch) { add(f, b.bytes) }, func(b batch, found []bool) {
			for i, key := range b.bytes {
				found[i] = f.Check(xxh3.Hash(key))
			}
		}}
	}}
}

var parquetBloom = parquetWith("parquet-go + xxh3 (not thread-safe)", func(f parquet.SplitBlockFilter, keys [][]byte) {
	var hashes [250]uint64
	for chunk := range slices.Chunk(keys, len(hashes)) {
		for i, key := range chunk {
			hashes[i] = xxh3.Hash(key)
		}
		f.InsertBulk(hashes[:len(chunk)])
	}
})

var unsureBloom = contestant{"nalgeon/unsure (not thread-safe)", 1, func(capacity int, rate float64) instance {
	f := unsure.New(capacity, rate)
	return instance{uint64(f.Size()), func(b batch) {
		for _, key := range b.bytes {
			f.Add(key)
		}
	}, func(b batch, found []bool) {
		for i, key := range b.bytes {
			found[i] = f.Contains(key)
		}
	}}
}}

// ownContestants is bloomsync with each hash, a key at a time and in batches.
var ownContestants = []contestant{
	ours("bloomsync XXH3", bytesOf, single, bloomsync.XXH3()), ours("bloomsync XXH3, batch", bytesOf, batched, bloomsync.XXH3()),
	ours("bloomsync MetroHash", bytesOf, single), ours("bloomsync MetroHash, batch", bytesOf, batched),
}
