package bloomsync_test

import (
	"math"
	"testing"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
)

func TestStats_EstimatedKeysWithinTenPercentAtAnyCount(t *testing.T) {
	for _, rate := range []float64{0.3, 0.01, 1e-6} {
		f := filtertest.NewFilter(nil, uint64(expect.Scaled(10_000_000)), rate)
		for _, keyCount := range []int{0, 1, 10, 100, 1000, 3000, 10_000, 100_000} {
			f.AddBatch(expect.Named("key", keyCount))
			if estimate := f.Stats().EstimatedKeys; math.Abs(float64(estimate)-float64(keyCount)) > 0.1*float64(keyCount) {
				t.Errorf("rate=%v: EstimatedKeys=%d, expected about %d", rate, estimate, keyCount)
			}
		}
	}
}
