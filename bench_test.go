package bloomsync_test

import (
	"bytes"
	"fmt"
	"io"
	"runtime/debug"
	"testing"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
)

// These time one package for profiling. The comparisons are in bench/.

func benchmarkFilter[K bloomsync.Key](b *testing.B, keys []K) {
	found := make([]bool, len(keys))
	for _, capacity := range []uint64{uint64(len(keys)), 1e8} {
		f := expect.Must(bloomsync.New[K](capacity, 0.01))
		each := func(name string, run func()) {
			b.Run(fmt.Sprintf("%.0e/%s", float64(capacity), name), func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					run()
				}
				b.ReportMetric(float64(b.Elapsed())/float64(b.N*len(keys)), "ns/key")
			})
		}
		each("Add", func() {
			for _, key := range keys {
				f.Add(key)
			}
		})
		each("Test", func() {
			for i, key := range keys {
				found[i] = f.Test(key)
			}
		})
		each("TestBatch", func() { f.TestBatch(keys, found) })
		each("AddBatch", func() { f.AddBatch(keys) })
		each("AddIfNewBatch", func() { f.AddIfNewBatch(keys, found) })
	}
}

func BenchmarkStrings(b *testing.B) { benchmarkFilter(b, expect.Named("user:0000", 1e6)) }

func BenchmarkIntegers(b *testing.B) {
	keys := make([]uint64, 1e6)
	for i := range keys {
		keys[i] = uint64(i)
	}
	benchmarkFilter(b, keys)
}

func BenchmarkNew(b *testing.B) {
	for b.Loop() {
		expect.Must(bloomsync.New[string](1000, 0.01))
	}
}

func BenchmarkWriteTo(b *testing.B) {
	f := filtertest.NewFilter(expect.Named("key", 1e6), 1e7, 0.01)
	b.SetBytes(int64(f.Stats().Bytes))
	for b.Loop() {
		expect.Must(f.WriteTo(io.Discard))
	}
}

func BenchmarkRead(b *testing.B) {
	file := expect.Must(filtertest.NewFilter(expect.Named("key", 1e6), 1e8, 0.01).MarshalBinary())
	b.SetBytes(int64(len(file)))
	for b.Loop() {
		expect.Must(bloomsync.Read[string](bytes.NewReader(file)))
		b.StopTimer()
		debug.FreeOSMemory()
		b.StartTimer()
	}
}
