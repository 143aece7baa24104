package bloomsync_test

import (
	"encoding/binary"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"testing"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
)

var soak = flag.Bool("soak", false, "measure rates up to 1e8 keys and down to 1e-7; takes about a quarter of an hour")

// measureRate fills a filter with keys 0 to n-1 and asks for later ones until
// about expected false positives are due.
func measureRate[K bloomsync.Key](t *testing.T, n int, rate, expected float64, key func(i uint64, reuse K) K, opts ...bloomsync.FilterOption) {
	f := expect.Must(bloomsync.New[K](uint64(n), rate, opts...))
	keys, found, next := make([]K, 4096), make([]bool, 4096), uint64(0)
	batch := func(n int) []K {
		for i := range n {
			keys[i] = key(next, keys[i])
			next++
		}
		return keys[:n]
	}
	for left := n; left > 0; left -= len(keys) {
		f.AddBatch(batch(min(left, len(keys))))
	}
	var asked, positives float64
	for ; asked*rate < expected; asked += float64(len(keys)) {
		f.TestBatch(batch(len(keys)), found)
		positives += float64(expect.CountTrue(found))
	}
	stats := f.Stats()
	t.Logf("measured %.2f× the rate, Stats says %.2f×, %.1f bits a key", positives/asked/rate, stats.FalsePositiveRate/rate, 8*float64(stats.Bytes)/float64(n))
	predicted := stats.FalsePositiveRate * asked
	noise := 4*math.Sqrt(predicted) + 2
	if stats.FalsePositiveRate > rate || stats.Layers != 1 || math.Abs(positives-predicted) > noise+0.03*predicted {
		t.Errorf("%.0f false positives in %.0f lookups; %+v", positives, asked, stats)
	}
	if expected >= 1000 && positives > rate*asked {
		t.Errorf("measured rate %v", positives/asked)
	}
}

// similarKeys has sequential keys for each path through XXH3.
var similarKeys = map[string]func(i uint64, reuse []byte) []byte{
	"8 bytes":    func(i uint64, b []byte) []byte { return binary.BigEndian.AppendUint64(b[:0], i) },
	"short text": func(i uint64, b []byte) []byte { return strconv.AppendUint(append(b[:0], "user:"...), i, 10) },
	"URLs": func(i uint64, b []byte) []byte {
		return append(strconv.AppendUint(append(b[:0], "https://example.com/item/"...), i, 10), "?source=newsletter"...)
	},
}

// A rate of 1e-9 is too low to measure, so its geometry and digests are overfilled until it can be.
func TestMeasuredRate_OverfilledWideXXH3MatchesPrediction(t *testing.T) {
	const capacity = 20_000
	for lengthClass, key := range similarKeys {
		f := expect.Must(bloomsync.New[[]byte](capacity, 1e-9, bloomsync.XXH3(), bloomsync.MaxBytes(expect.Must(bloomsync.SizeFor(capacity, 1e-9)))))
		var buffer []byte
		for i := range uint64(4 * capacity) {
			buffer = key(i, buffer)
			f.Add(buffer)
		}
		stats, lookupCount, positives := f.Stats(), expect.Scaled(2_000_000), 0.0
		for i := range uint64(lookupCount) {
			if buffer = key(4*capacity+i, buffer); f.Test(buffer) {
				positives++
			}
		}
		if predicted := stats.FalsePositiveRate * float64(lookupCount); stats.Hash != "xxh3-128" || predicted < 100 || math.Abs(positives-predicted) > 4*math.Sqrt(predicted) {
			t.Errorf("%s: %.0f false positives, expected %.0f; %+v", lengthClass, positives, predicted, stats)
		}
	}
}

func TestMeasuredRate(t *testing.T) {
	sizes, rates, lookups := []int{1, 10, 1000, expect.Scaled(300_000)}, []float64{0.9, 0.5, 0.1, 0.01, 0.001}, 2e6
	if *soak {
		sizes, rates, lookups = append(sizes, 1e8), append(rates, 1e-5, 1e-7), 1e9
	}
	if expect.RaceEnabled {
		lookups = 2e4
	}
	for _, n := range sizes {
		for _, rate := range rates {
			expected := min(2e4, lookups*rate)
			name := fmt.Sprintf("%d keys at %v/", n, rate)
			t.Run(name+"sequential integers", func(t *testing.T) {
				measureRate(t, n, rate, expected, func(i, _ uint64) uint64 { return i })
			})
			t.Run(name+"near-identical strings", func(t *testing.T) {
				measureRate(t, n, rate, expected, func(i uint64, b []byte) []byte {
					return strconv.AppendUint(append(b[:0], "https://example.com/item/"...), i, 10)
				})
			})
			for lengthClass, key := range similarKeys {
				t.Run(name+"XXH3/"+lengthClass, func(t *testing.T) { measureRate(t, n, rate, expected/4, key, bloomsync.XXH3()) })
			}
			t.Run(name+"random bytes", func(t *testing.T) {
				rng := rand.NewPCG(uint64(n), 1)
				measureRate(t, n, rate, expected, func(_ uint64, b []byte) []byte {
					return binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(b[:0], rng.Uint64()), rng.Uint64())
				})
			})
		}
	}
}
