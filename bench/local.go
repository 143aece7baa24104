package main

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bloomsync/bloomsync"
)

func sizes() []int { return sizesUpTo(*largeKeys) }

func sizesUpTo(large float64) []int {
	return slices.DeleteFunc([]int{int(*smallKeys), int(large)}, func(keys int) bool { return keys == 0 })
}

// rivals are the fastest peers beside bloomsync. The first is the baseline of every table.
func rivals() []contestant {
	return slices.Concat([]contestant{parquetBloom}, safePeers, ownContestants, []contestant{unsureBloom}, otherPeers)
}

func localSuite() {
	var panels []bars
	for _, keys := range sizes() {
		contestants := append(rivals(), bitsAndBlooms)
		charted := len(contestants)
		for _, goroutines := range []int{2, 8} {
			for _, c := range slices.Concat(safePeers, ownContestants) {
				contestants = append(contestants, c.from(goroutines))
			}
		}
		lookups := compare(keys, 0.01, uneven, contestants)
		lookups.names, lookups.ns = lookups.names[:charted], lookups.ns[:charted]
		panels = append(panels, lookups)
	}
	if *chartPath != "" {
		writeChart(panels)
	}
}

func evenSuite() {
	for _, keys := range sizes() {
		compare(keys, 0.01, fixed(16), slices.Concat(rivals(), []contestant{
			ours("bloomsync XXH3, [16]byte", arraysOf, single, bloomsync.XXH3()), ours("bloomsync XXH3, [16]byte, batch", arraysOf, batched, bloomsync.XXH3()),
			ours("bloomsync MetroHash, [16]byte", arraysOf, single), ours("bloomsync MetroHash, [16]byte, batch", arraysOf, batched),
			ours("bloomsync, uint64", idsOf, single), ours("bloomsync, uint64, batch", idsOf, batched),
		}, integerPeers))
	}
}

func textsSuite() {
	for _, keys := range sizesUpTo(*largeKeys / 5) {
		for _, kind := range []keyKind{realWords, emails, webURLs} {
			compare(keys, 0.01, kind, rivals())
		}
	}
}

func lengthsSuite() {
	for _, length := range []int{4, 8, 15, 20, 31, 32, 36, 64, 200, 2000} {
		compare(1e5, 0.01, fixed(length), rivals())
	}
}

func ratesSuite() {
	for _, keys := range sizesUpTo(*largeKeys / 5) {
		for _, rate := range []float64{0.1, 1e-4, 1e-9} {
			compare(keys, rate, uneven, rivals())
		}
	}
}

// together gives each of some goroutines a share of n items, and returns the
// nanoseconds until all have ended. The clock starts when each core is awake.
func together(goroutines, n int, run func(from, to int)) float64 {
	var (
		wg      sync.WaitGroup
		awake   atomic.Int64
		start   time.Time
		started atomic.Bool
		elapsed = make([]time.Duration, goroutines)
	)
	work := func(i int) {
		if awake.Add(1) == int64(min(goroutines, runtime.GOMAXPROCS(0))) {
			start = time.Now()
			started.Store(true)
		}
		for !started.Load() {
		}
		run(i*n/goroutines, (i+1)*n/goroutines)
		elapsed[i] = time.Since(start)
	}
	for i := 1; i < goroutines; i++ {
		wg.Go(func() { work(i) })
	}
	work(0)
	wg.Wait()
	return float64(slices.Max(elapsed))
}

// compare prints one table. With several goroutines, a time is that of all together.
func compare(keys int, rate float64, kind keyKind, contestants []contestant) (lookups bars) {
	debug.FreeOSMemory()
	maker, found := newKeyMaker(kind), make([]bool, block)
	filters := make([]instance, len(contestants))
	adds, tests := make([][]float64, len(filters)), make([][]float64, len(filters))
	for range max(1, *rounds*5*block/keys) {
		spent := make([]float64, len(filters))
		for i, c := range contestants {
			filters[i] = c.make(keys, rate)
		}
		for first := 0; first < keys; first += block {
			b := maker.sequence(first, keys)
			for i, f := range filters {
				spent[i] += together(contestants[i].goroutines, len(b.ids), func(from, to int) { f.add(b.slice(from, to)) })
			}
		}
		for i := range filters {
			adds[i] = append(adds[i], spent[i]/float64(keys))
		}
	}
	for range 10 * *rounds {
		b := maker.lookups(keys)
		for i, f := range filters {
			tests[i] = append(tests[i], together(contestants[i].goroutines, block, func(from, to int) { f.test(b.slice(from, to), found[from:]) })/block)
		}
	}
	const probes = 10 * block
	falsePositives := make([]int, len(filters))
	for first := absent; first < absent+probes; first += block {
		b := maker.sequence(first, absent+probes)
		for i, f := range filters {
			f.test(b, found)
			falsePositives[i] += count(found)
		}
	}

	table(fmt.Sprintf("%.0e keys, %s, at rate %v", float64(keys), kind.name, rate), "filter", "test ns", "× parquet", "add ns", "× parquet", "bits/key", "measured rate")
	for i, f := range filters {
		lookups.names, lookups.ns = append(lookups.names, contestants[i].name), append(lookups.ns, median(tests[i]))
		cells := []string{contestants[i].name}
		for _, samples := range [][][]float64{tests, adds} {
			ns := median(samples[i])
			cells = append(cells, figure(ns), figure(median(samples[0])/ns))
		}
		row(append(cells, figure(8*float64(f.bytes)/float64(keys)), percent(float64(falsePositives[i])/probes))...)
	}
	lookups.title = fmt.Sprintf("Million lookups a second on one core: %v million keys of %s", float64(keys)/1e6, kind.name)
	return lookups
}
