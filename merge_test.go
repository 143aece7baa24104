package bloomsync_test

import (
	"bytes"
	"math"
	"math/rand/v2"
	"regexp"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
)

const mergeCapacity, mergeRate = 20_000, 0.01

func newPartition(prefix string, keyCount int, opts ...bloomsync.FilterOption) (*bloomsync.Filter[string], []string) {
	keys := expect.Named(prefix, keyCount)
	return filtertest.NewFilter(keys, mergeCapacity, mergeRate, opts...), keys
}

func assertLayerCount(t *testing.T, f *bloomsync.Filter[string], expected int) {
	t.Helper()
	if stats := f.Stats(); stats.Layers != expected {
		t.Fatalf("%d layers, expected %d: %+v", stats.Layers, expected, stats)
	}
}

func TestUnion_KeysWithinCapacityShareOneLayer(t *testing.T) {
	merged, _ := newPartition("", 0)
	for i := range 100 {
		part, keys := newPartition(strconv.Itoa(i), mergeCapacity/100)
		expect.OK(t, merged.Union(part))
		filtertest.AssertContainsAll(t, merged, keys)
	}
	assertLayerCount(t, merged, 1)
	filtertest.AssertFalsePositiveRate(t, merged, mergeRate)
}

func TestUnion_FullFiltersBecomeLayersUpToTwiceTheRate(t *testing.T) {
	merged, firstKeys := newPartition("first", mergeCapacity)
	second, secondKeys := newPartition("second", mergeCapacity)
	for range 3 {
		expect.OK(t, merged.Union(second))
		assertLayerCount(t, merged, 2)
	}
	filtertest.AssertContainsAll(t, merged, firstKeys, secondKeys)
	filtertest.AssertFalsePositiveRate(t, merged, 2*mergeRate)

	before := expect.Must(merged.MarshalBinary())
	third, _ := newPartition("third", mergeCapacity)
	err := merged.Union(third)
	expect.Error(t, err, bloomsync.ErrTooLarge)
	needed := expect.Must(strconv.ParseFloat(regexp.MustCompile(`capacity of about (\d+)`).FindStringSubmatch(err.Error())[1], 64))
	if math.Abs(needed/(3*mergeCapacity)-1) > 0.02 {
		t.Errorf("the error should name a capacity of about %d: %v", 3*mergeCapacity, err)
	}
	if !bytes.Equal(before, expect.Must(merged.MarshalBinary())) {
		t.Error("a refused Union changed the filter")
	}
}

func TestUnion_RepeatedSnapshotsOfGrowingFilterAddNoLayers(t *testing.T) {
	merged, _ := newPartition("", 0)
	source, _ := newPartition("", 0)
	for i := range 50 {
		source.AddBatch(expect.Named(strconv.Itoa(i), mergeCapacity/7))
		expect.OK(t, merged.Union(source))
		assertLayerCount(t, merged, source.Stats().Layers)
	}
	filtertest.AssertFalsePositiveRate(t, merged, mergeRate)
}

func TestUnion_FixedFilterOverfills(t *testing.T) {
	merged, firstKeys := newPartition("first", mergeCapacity, bloomsync.Fixed())
	second, secondKeys := newPartition("second", mergeCapacity, bloomsync.Fixed())
	expect.OK(t, merged.Union(second))
	filtertest.AssertContainsAll(t, merged, firstKeys, secondKeys)
	if stats := merged.Stats(); stats.Layers != 1 || !stats.Full || stats.FalsePositiveRate < 10*mergeRate {
		t.Errorf("expected one overfull layer: %+v", stats)
	}
}

func TestUnion_RespectsMaxBytes(t *testing.T) {
	ceiling := bloomsync.MaxBytes(expect.Must(bloomsync.SizeFor(mergeCapacity, mergeRate)))
	merged, _ := newPartition("first", mergeCapacity, ceiling)
	second, _ := newPartition("second", mergeCapacity, ceiling)
	expect.Error(t, merged.Union(second), bloomsync.ErrTooLarge)

	overfull, keys := newPartition("first", 3*mergeCapacity, ceiling)
	expect.OK(t, merged.Union(overfull))
	assertLayerCount(t, merged, 1)
	filtertest.AssertContainsAll(t, merged, keys)
}

func TestUnion_RandomMergesAndAddsStayWithinTwiceTheRate(t *testing.T) {
	const capacity = 5000
	for seed := range uint64(expect.Scaled(60)) {
		synctest.Test(t, func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			window := bloomsync.Window(time.Duration(seed%2) * time.Hour)
			merged := filtertest.NewFilter(nil, capacity, mergeRate, window)
			for step := range 20 {
				keys := expect.Named(strconv.Itoa(step), int(capacity*math.Pow(2, 1-5*random.Float64())))
				if random.IntN(4) == 0 {
					merged.AddBatch(keys)
				} else if err := merged.Union(filtertest.NewFilter(keys, capacity, mergeRate, window)); err != nil {
					expect.Error(t, err, bloomsync.ErrTooLarge)
					keys = nil
				}
				filtertest.AssertContainsAll(t, merged, keys)
				if stats := merged.Stats(); stats.FalsePositiveRate > 2*mergeRate {
					t.Fatalf("seed %d, step %d: %+v", seed, step, stats)
				}
				time.Sleep(time.Duration(random.IntN(10)) * time.Minute)
			}
		})
	}
}
