package bloomsync_test

import (
	"bytes"
	"math/rand/v2"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
)

const (
	window = time.Hour
	gone   = window*13/10 + 5*time.Millisecond
)

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func TestWindowKeepsAKeyForItsLengthAndThenForgets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rng := rand.New(rand.NewPCG(1, 1))
		f := filtertest.NewFilter(nil, 1000, 1e-9, bloomsync.Window(window))
		var added []time.Time
		for i := range 400 {
			f.Add(strconv.Itoa(i))
			added = append(added, time.Now())
			pass(time.Duration(rng.Int64N(int64(window / 20))))
			if i%150 == 149 {
				pass(3 * window)
			}
			for j, at := range added {
				if age, found := time.Since(at), f.Test(strconv.Itoa(j)); age <= window && !found || age >= gone && found {
					t.Fatalf("a key of age %v tests %v", age, found)
				}
			}
		}
	})
}

func TestWindowKeepsTheRateUnderSteadyLoadAndBursts(t *testing.T) {
	for _, perMinute := range []int{200, 200 + expect.Scaled(2000)} {
		synctest.Test(t, func(t *testing.T) {
			f := filtertest.NewFilter(nil, 200*60, 0.01, bloomsync.Window(window))
			for minute := range 200 {
				f.AddBatch(expect.Named(strconv.Itoa(minute), perMinute))
				if s := f.Stats(); s.FalsePositiveRate > 0.01 {
					t.Fatalf("minute %d: %+v", minute, s)
				}
				pass(time.Minute)
			}
			filtertest.AssertFalsePositiveRate(t, f, 0.01)
		})
	}
}

func TestSeeingAKeyAgainRestartsItsWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := filtertest.NewFilter([]string{"key"}, 1000, 0.01, bloomsync.Window(window))
		for range 5 {
			if pass(window); f.AddIfNew("key") {
				t.Fatal("the key was forgotten")
			}
		}
	})
}

func TestWindowSurvivesFilesClonesAndUnions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old, recent := expect.Named("old", 100), expect.Named("recent", 100)
		f := filtertest.NewFilter(old, 1000, 0.01, bloomsync.Window(window))
		pass(window / 2)
		expect.OK(t, f.Union(filtertest.NewFilter(recent, 1000, 0.01, bloomsync.Window(window))))
		file, clone := expect.Must(f.MarshalBinary()), expect.Must(f.Clone())
		read := func() *bloomsync.Filter[string] { return expect.Must(bloomsync.Read[string](bytes.NewReader(file))) }
		early := read()
		filtertest.AssertContainsAll(t, early, old, recent)
		pass(window)
		for _, g := range []*bloomsync.Filter[string]{f, clone, early, read()} {
			filtertest.AssertContainsAll(t, g, recent)
			filtertest.AssertContainsNone(t, g, old)
		}
		pass(100 * window)
		late := read()
		filtertest.AssertContainsNone(t, late, recent)
		late.AddBatch(old)
		filtertest.AssertContainsAll(t, late, old)
	})
}
