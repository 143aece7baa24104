package bloomsync_test

import (
	"bytes"
	"math"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
)

// allocationRuns averages out the allocations of other goroutines, which are counted too.
const allocationRuns = 50

type (
	userID int32
	email  string
)

func checkKeyType[K bloomsync.Key](t *testing.T, key func(int) K) {
	for _, rate := range []float64{0.01, 1e-9} {
		f := expect.Must(bloomsync.New[K](1000, rate))
		keys, found := make([]K, 2000), make([]bool, 2000)
		for i := range keys {
			keys[i] = key(i)
		}
		f.AddBatch(keys[:300])
		f.AddIfNewBatch(keys[300:600], found)
		for i := 600; i < 800; i++ {
			f.Add(keys[i])
			f.AddIfNew(keys[i+200])
		}
		filtertest.AssertContainsAll(t, f, keys[:1000])
		filtertest.AssertContainsNone(t, f, keys[1000:])
		f.TestBatch(keys, found)
		for i, k := range keys {
			if f.Test(k) != found[i] {
				t.Fatalf("%T: Test and TestBatch differ on key %d", k, i)
			}
		}
		if n := testing.AllocsPerRun(allocationRuns, func() {
			f.Add(keys[0])
			f.Test(keys[1])
			f.AddIfNew(keys[2])
			f.AddBatch(keys[:500])
			f.TestBatch(keys, found)
			f.AddIfNewBatch(keys[:500], found)
		}); n != 0 {
			t.Errorf("%T: %v allocations", keys[0], n)
		}
	}
}

func TestEveryKeyType(t *testing.T) {
	names := expect.Named("key", 2000)
	checkKeyType(t, func(i int) string { return names[i] })
	checkKeyType(t, func(i int) email { return email(names[i]) })
	checkKeyType(t, func(i int) []byte { return []byte(names[i]) })
	checkKeyType(t, func(i int) int { return i - 500 })
	checkKeyType(t, func(i int) userID { return userID(i - 500) })
	checkKeyType(t, func(i int) int64 { return int64(i) << 40 })
	checkKeyType(t, func(i int) uint { return uint(i) })
	checkKeyType(t, func(i int) uint32 { return math.MaxUint32 - uint32(i) })
	checkKeyType(t, func(i int) uint64 { return math.MaxUint64 - uint64(i) })
}

func TestKeysOnTheStackStayThere(t *testing.T) {
	f := expect.Must(bloomsync.New[[]byte](10, 0.01))
	if n := testing.AllocsPerRun(allocationRuns, func() {
		var uuid [16]byte
		f.Add(uuid[:])
		f.Test(uuid[:])
		f.AddIfNew(uuid[:])
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func reopen[To, From bloomsync.Key](keys ...From) (*bloomsync.Filter[To], error) {
	f := expect.Must(bloomsync.New[From](100, 1e-6))
	f.AddBatch(keys)
	return bloomsync.Read[To](bytes.NewReader(expect.Must(f.MarshalBinary())))
}

func TestAKeyIsTheSameInEveryTypeOfItsKind(t *testing.T) {
	filtertest.AssertContainsAll(t, expect.Must(reopen[int64, int32](-1, math.MinInt32, 7)), []int64{-1, math.MinInt32, 7})
	filtertest.AssertContainsAll(t, expect.Must(reopen[int64, uint32](math.MaxUint32)), []int64{math.MaxUint32})
	filtertest.AssertContainsNone(t, expect.Must(reopen[int32, uint32](math.MaxUint32)), []int32{-1})
	filtertest.AssertContainsAll(t, expect.Must(reopen[uint, int](7)), []uint{7})
	filtertest.AssertContainsAll(t, expect.Must(reopen[[]byte]("", "é")), [][]byte{nil, []byte("é")})
	expect.Error(t, expect.ErrorOf(reopen[string](7)), bloomsync.ErrMismatch)
	expect.Error(t, expect.ErrorOf(reopen[int]("7")), bloomsync.ErrMismatch)
}

func TestBadParameters(t *testing.T) {
	for _, rate := range []float64{0, 1, -0.1, 5, math.NaN(), math.Inf(1), 1e-300} {
		expect.Error(t, expect.ErrorOf(bloomsync.New[string](10, rate)), bloomsync.ErrInvalid)
	}
	expect.Error(t, expect.ErrorOf(bloomsync.New[string](0, 0.01)), bloomsync.ErrInvalid)
	expect.Error(t, expect.ErrorOf(bloomsync.New[string](10, 0.01, bloomsync.Window(-1))), bloomsync.ErrInvalid)
	expect.Error(t, expect.ErrorOf(bloomsync.New[string](math.MaxUint64, 0.01)), bloomsync.ErrTooLarge)
	expect.Error(t, expect.ErrorOf(bloomsync.New[string](1e13, 0.01)), bloomsync.ErrTooLarge)
	expect.Error(t, expect.ErrorOf(bloomsync.New[string](1e6, 0.01, bloomsync.MaxBytes(1000))), bloomsync.ErrTooLarge)
	expect.Error(t, expect.ErrorOf(bloomsync.NewSized[string](0, 1000)), bloomsync.ErrInvalid)
	expect.Error(t, expect.ErrorOf(bloomsync.NewSized[string](10, 63)), bloomsync.ErrInvalid)
	expect.Error(t, expect.ErrorOf(bloomsync.NewSized[string](10, math.MaxUint64)), bloomsync.ErrTooLarge)
}

func TestShortResultsPanicBeforeAnyWork(t *testing.T) {
	f := filtertest.NewFilter(nil, 10, 0.01)
	defer func() {
		if recover() == nil || f.Test("a") {
			t.Error("want a panic and no key added")
		}
	}()
	f.AddIfNewBatch([]string{"a", "b"}, make([]bool, 1, 2))
}

func TestSizing(t *testing.T) {
	if n := testing.AllocsPerRun(allocationRuns, func() { expect.Must(bloomsync.SizeFor(2e9, 0.01)); expect.Must(bloomsync.RateFor(2e9, 500e6)) }); n != 0 {
		t.Errorf("sizing made %v allocations", n)
	}
	if rate := expect.Must(bloomsync.RateFor(2e9, 500e6)); math.Abs(rate-0.393) > 0.005 {
		t.Errorf("two bits a key give %v", rate)
	}
	size := expect.Must(bloomsync.SizeFor(1e5, 0.01))
	if got := filtertest.NewFilter(nil, 1e5, 0.01).Stats().Bytes; got != size || expect.Must(bloomsync.RateFor(1e5, size)) > 0.01 {
		t.Errorf("SizeFor says %d bytes, and New takes %d", size, got)
	}
	f := expect.Must(bloomsync.NewSized[string](1e5, 100_000))
	f.AddBatch(expect.Named("key", 1e5))
	rate, stats := expect.Must(bloomsync.RateFor(1e5, 100_000)), f.Stats()
	if stats.Bytes > 100_000 || stats.Bytes < 99_000 || stats.Full || math.Abs(stats.FalsePositiveRate/rate-1) > 0.05 {
		t.Errorf("RateFor says %v, and NewSized gives %+v", rate, stats)
	}
}

func TestRateHoldsAtAHundredTimesCapacity(t *testing.T) {
	for _, capacity := range []int{1, 100, expect.Scaled(5000)} {
		for _, rate := range []float64{0.5, 0.01} {
			keys := expect.Named("key", 100*capacity)
			batched, single := filtertest.NewFilter(keys, uint64(capacity), rate), filtertest.NewFilter(nil, uint64(capacity), rate)
			for _, key := range keys {
				single.Add(key)
			}
			for _, f := range []*bloomsync.Filter[string]{batched, single} {
				filtertest.AssertContainsAll(t, f, keys)
				filtertest.AssertFalsePositiveRate(t, f, rate)
				if s := f.Stats(); s.Full || s.FalsePositiveRate > rate || s.Layers > 6 {
					t.Errorf("capacity %d, rate %v: %+v", capacity, rate, s)
				}
			}
		}
	}
}

func TestRepeatedKeysDoNotGrowTheFilter(t *testing.T) {
	keys := expect.Named("key", 20_000)
	f := filtertest.NewFilter(nil, 20_000, 0.01)
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() { f.AddBatch(keys) })
	}
	wg.Wait()
	if s := f.Stats(); s.Layers != 1 {
		t.Errorf("%+v", s)
	}
}

func TestAFilterThatCannotGrowSaysSo(t *testing.T) {
	keys := expect.Named("key", 100_000)
	for _, c := range []struct {
		option   bloomsync.FilterOption
		maxBytes uint64
	}{{bloomsync.Fixed(), 2000}, {bloomsync.MaxBytes(30_000), 30_000}} {
		f := filtertest.NewFilter(keys[:1000], 1000, 0.01, c.option)
		if f.Stats().Full {
			t.Error("full at capacity")
		}
		f.AddBatch(keys)
		filtertest.AssertContainsAll(t, f, keys)
		reread := expect.Must(bloomsync.Read[string](bytes.NewReader(expect.Must(f.MarshalBinary()))))
		if s := f.Stats(); !s.Full || s.Bytes > c.maxBytes || s.Bytes < c.maxBytes/2 || s.FalsePositiveRate < 0.1 || s != reread.Stats() {
			t.Errorf("%+v, and reread %+v", s, reread.Stats())
		}
	}
}

func TestConcurrentFillEqualsSequentialFill(t *testing.T) {
	keys := expect.Named("key", 200_000)
	f := filtertest.NewFilter(nil, 200_000, 0.001)
	var wg sync.WaitGroup
	for i, part := range slices.Collect(slices.Chunk(keys, 50_000)) {
		wg.Go(func() {
			if i%2 == 0 {
				f.AddBatch(part)
			}
			for _, key := range part {
				if f.Add(key); !f.Test(key) {
					t.Errorf("%s is absent after Add", key)
					return
				}
			}
		})
	}
	wg.Wait()
	if !bytes.Equal(expect.Must(f.MarshalBinary()), expect.Must(filtertest.NewFilter(keys, 200_000, 0.001).MarshalBinary())) {
		t.Error("the bits differ")
	}
}

func TestAddIfNewHasOneWinnerThroughGrowth(t *testing.T) {
	keys := expect.Named("key", 50_000)
	f := filtertest.NewFilter(nil, 100, 1e-9)
	wins := make([]atomic.Int32, len(keys))
	var wg sync.WaitGroup
	for worker := range 5 {
		wg.Go(func() {
			added := make([]bool, []int{10, 500, 500, 10, 10}[worker])
			for i := 0; i < len(keys); i += len(added) {
				if worker < 3 {
					f.AddIfNewBatch(keys[i:i+len(added)], added)
				}
				for j := range added {
					if worker < 3 && added[j] || worker >= 3 && f.AddIfNew(keys[i+j]) {
						wins[i+j].Add(1)
					}
				}
			}
		})
	}
	wg.Wait()
	for i := range wins {
		if n := wins[i].Load(); n != 1 {
			t.Fatalf("%s has %d winners", keys[i], n)
		}
	}
}

func TestUnion(t *testing.T) {
	few, many := expect.Named("few", 300), expect.Named("many", 20_000)
	small, grown := filtertest.NewFilter(few, 1000, 0.01), filtertest.NewFilter(many, 1000, 0.01)
	expect.OK(t, small.Union(grown))
	expect.OK(t, small.Union(small))
	filtertest.AssertContainsAll(t, small, few, many)
	later := expect.Named("later", 1000)
	small.AddBatch(later)
	filtertest.AssertContainsNone(t, grown, later)

	for _, other := range []*bloomsync.Filter[string]{
		filtertest.NewFilter(many, 5000, 0.01), filtertest.NewFilter(many, 1000, 0.001), filtertest.NewFilter(many, 1000, 0.01, bloomsync.Seed(1)),
	} {
		expect.Error(t, filtertest.NewFilter(nil, 1000, 0.01).Union(other), bloomsync.ErrMismatch)
	}
	fixed := filtertest.NewFilter(nil, 1000, 0.01, bloomsync.Fixed())
	expect.Error(t, fixed.Union(grown), bloomsync.ErrMismatch)
	filtertest.AssertContainsNone(t, fixed, many)
}

func TestIntersect(t *testing.T) {
	keys := expect.Named("key", 1500)
	f := filtertest.NewFilter(keys[:1000], 1000, 0.01)
	expect.OK(t, f.Intersect(filtertest.NewFilter(keys[500:], 1000, 0.01)))
	filtertest.AssertContainsAll(t, f, keys[500:1000])
	filtertest.AssertContainsNone(t, f, keys[:500])
	expect.Error(t, f.Intersect(filtertest.NewFilter(keys, 1000, 0.01)), bloomsync.ErrMismatch)
}

func TestCloneAndReset(t *testing.T) {
	keys := expect.Named("key", 5000)
	f := filtertest.NewFilter(keys, 1000, 0.01)
	clone := expect.Must(f.Clone())
	f.Reset()
	filtertest.AssertContainsAll(t, clone, keys)
	if got, want := f.Stats(), filtertest.NewFilter(nil, 1000, 0.01).Stats(); got != want || filtertest.CountPresent(f, keys) > 0 {
		t.Errorf("after Reset %+v, want %+v", got, want)
	}
}

func allocatedBy(run func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	run()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

// One call more makes a lookup a fifth slower.
func TestLookupsAreInlined(t *testing.T) {
	expect.SkipIfShort(t, "it runs the compiler")
	if runtime.GOARCH != "amd64" {
		t.Skip("it checks inlining on amd64 only")
	}
	report, err := exec.Command("go", "build", "-gcflags=-m", "-o", os.DevNull, "./examples/quickstart").CombinedOutput()
	expect.OK(t, err)
	for _, method := range []string{"Filter[go.shape.string]).Test", "Filter[go.shape.string]).Add", "Shared[go.shape.string]).Test"} {
		if !strings.Contains(string(report), "inlining call to bloomsync.(*"+method+"\n") {
			t.Errorf("%s is not inlined", method)
		}
	}
}
