package filtertest

import "testing"

func TestMaxFalsePositives(t *testing.T) {
	for _, c := range []struct {
		lookupCount int
		rate        float64
		expected    int
	}{{1000, 0, 0}, {1000, 1e-9, 0}, {1000, 0.001, 5}, {1000, 0.01, 21}, {1, 0.01, 0}, {100, 0.01, 3}} {
		if actual := maxFalsePositives(c.lookupCount, c.rate); actual != c.expected {
			t.Errorf("maxFalsePositives(%d, %v) = %d, expected %d", c.lookupCount, c.rate, actual, c.expected)
		}
	}
}
