// Package filtertest builds filters for tests and asserts on their contents.
// It is separate from package expect, which the tests of bloomsync's own dependencies import.
package filtertest

import (
	"crypto/sha256"
	"fmt"
	"math"
	"testing"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
)

// NewFilter returns a filter that contains keys. It panics on invalid parameters.
func NewFilter(keys []string, capacity uint64, rate float64, opts ...bloomsync.FilterOption) *bloomsync.Filter[string] {
	f := expect.Must(bloomsync.New[string](capacity, rate, opts...))
	f.AddBatch(keys)
	return f
}

// CountPresent returns the number of keys that test true in f.
func CountPresent[K bloomsync.Key](f *bloomsync.Filter[K], keys []K) int {
	found := make([]bool, len(keys))
	f.TestBatch(keys, found)
	return expect.CountTrue(found)
}

// AssertContainsAll fails the test unless every key of every list tests true in f.
func AssertContainsAll[K bloomsync.Key](t testing.TB, f *bloomsync.Filter[K], lists ...[]K) {
	t.Helper()
	for i, keys := range lists {
		if n := CountPresent(f, keys); n != len(keys) {
			t.Fatalf("list %d: %d of %d keys are missing", i, len(keys)-n, len(keys))
		}
	}
}

// AssertContainsNone fails the test if CheckContainsNone returns an error.
func AssertContainsNone[K bloomsync.Key](t testing.TB, f *bloomsync.Filter[K], keys []K) {
	t.Helper()
	expect.OK(t, CheckContainsNone(f, keys))
}

// CheckContainsNone returns an error if more of keys test true in f than false positives explain.
// The rate is f's current one, or its target if that is lower. The bound is that of maxFalsePositives.
func CheckContainsNone[K bloomsync.Key](f *bloomsync.Filter[K], keys []K) error {
	stats := f.Stats()
	rate := min(stats.FalsePositiveRate, stats.TargetRate)
	if count, limit := CountPresent(f, keys), maxFalsePositives(len(keys), rate); count > limit {
		return fmt.Errorf("%d of %d absent keys test true, expected at most %d at a rate of %.3g", count, len(keys), limit, rate)
	}
	return nil
}

// maxFalsePositives returns the 99.9th percentile of the number of false positives in lookupCount lookups
// at rate, which is binomial. It is capped at lookupCount/30, so that a check of a few keys can still fail.
func maxFalsePositives(lookupCount int, rate float64) int {
	n, limit := float64(lookupCount), 0
	logProbability := n * math.Log1p(-rate) // of exactly limit false positives
	for cumulative := math.Exp(logProbability); cumulative < 0.999 && limit < lookupCount/30; limit++ {
		logProbability += math.Log((n - float64(limit)) / float64(limit+1) * rate / (1 - rate))
		cumulative += math.Exp(logProbability)
	}
	return limit
}

// AssertFalsePositiveRate fails the test if f's measured false positive rate exceeds rate.
func AssertFalsePositiveRate(t testing.TB, f *bloomsync.Filter[string], rate float64) {
	t.Helper()
	absent := expect.Named("absent", expect.Scaled(int(3000/rate)))
	tolerance := 0.0
	if expect.RaceEnabled {
		tolerance = 0.15
	}
	if measured := float64(CountPresent(f, absent)) / float64(len(absent)); measured > rate*(1+tolerance) {
		t.Fatalf("measured false positive rate %.3g, expected at most %v; %+v", measured, rate, f.Stats())
	}
}

// NewArrayKeys returns count distinct array keys, and the same bytes as strings.
func NewArrayKeys[K ~[16]byte | ~[20]byte | ~[32]byte](count int) (arrays []K, texts []string) {
	arrays, texts = make([]K, count), make([]string, count)
	for i, key := range expect.Named("key", count) {
		sum := sha256.Sum256([]byte(key))
		prefix := sum[:len(arrays[i])]
		arrays[i], texts[i] = K(prefix), string(prefix)
	}
	return arrays, texts
}
