package layer

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/probe"
)

func newSpec(t *testing.T, capacity uint64, rate float64) Spec {
	t.Helper()
	spec, err := Request{Capacity: capacity, Rate: rate}.ForRate()
	if err != nil {
		t.Fatal(err)
	}
	return spec
}

func newFilledLayer(t *testing.T, shape Shape, keys int, rng *rand.Rand) Layer {
	t.Helper()
	l, err := New(shape)
	if err != nil {
		t.Fatal(err)
	}
	digests := make([]probe.Digest, keys)
	for i := range digests {
		digests[i] = probe.Digest{Lo: rng.Uint64(), Hi: rng.Uint64()}
	}
	l.Data.Add(digests)
	return l
}

func TestSizeIsNearTheClassicFormula(t *testing.T) {
	for _, capacity := range []uint64{1e4, 3e4, 1e5, 3e5, 1e6, 1e8, 2e9} {
		for rate := 0.1; rate >= 1e-12; rate *= 0.9 {
			classic := float64(capacity) * -math.Log(rate) / (math.Ln2 * math.Ln2) / 8
			if g := newSpec(t, capacity, rate).Base; float64(g.Bytes()) > 1.15*classic {
				t.Errorf("%d keys at %.3g: %+v is %.3f× the classic size", capacity, rate, g, float64(g.Bytes())/classic)
			}
		}
	}
}

// Rates too low to observe are read from the bits instead.
func TestModelMatchesTheBits(t *testing.T) {
	if expect.RaceEnabled {
		t.Skip("it has one goroutine, and is slow under the race detector")
	}
	const keys = 500_000
	for _, rate := range []float64{0.9, 0.5, 0.1, 0.01, 1e-3, 1e-5, 1e-7, 1e-9, 1e-12} {
		l := newFilledLayer(t, newSpec(t, keys, rate).FirstShape(time.Time{}), keys, rand.New(rand.NewPCG(1, 1)))
		model, _ := modelRate(l.Geometry, keys)
		if exact := l.Data.ExactRate(); exact > rate || math.Abs(exact/model-1) > 0.06 {
			t.Errorf("rate %v: the bits give %.3g and the model %.3g", rate, exact, model)
		}
		if estimate := l.Data.Keys(); math.Abs(estimate/keys-1) > 0.01 {
			t.Errorf("rate %v: estimated %.0f keys", rate, estimate)
		}
	}
}

func TestEverySmallFilterKeepsItsRateAndDoesNotGrow(t *testing.T) {
	if expect.RaceEnabled {
		t.Skip("it has one goroutine, and is slow under the race detector")
	}
	rng := rand.New(rand.NewPCG(2, 2))
	for _, keys := range []int{1, 2, 5, 20, 50, 200, 1000, 10_000} {
		for _, rate := range []float64{0.9, 0.3, 0.01, 1e-4, 1e-7, 1e-12} {
			spec := newSpec(t, uint64(keys), rate)
			for trial := range 40 {
				l := newFilledLayer(t, spec.FirstShape(time.Time{}), keys, rng)
				if exact := l.Data.ExactRate(); exact > rate {
					t.Errorf("%d keys at %v, trial %d: rate %.3g", keys, rate, trial, exact)
				}
				if l.FreeKeys(l.Data.Keys()) == 0 {
					t.Errorf("%d keys at %v, trial %d: full at capacity", keys, rate, trial)
				}
			}
		}
	}
}

func TestBudgetsOfAllLayersFitTheRate(t *testing.T) {
	for _, rate := range []float64{0.5, 0.01, 1e-9} {
		spec := newSpec(t, 10, rate)
		shapes, sum := []Shape{spec.FirstShape(time.Time{})}, 0.0
		for next, ok := spec.NextShape(shapes); ok; next, ok = spec.NextShape(shapes) {
			shapes = append(shapes, next)
		}
		for _, shape := range shapes {
			r, _ := modelRate(shape.Geometry, shape.Limit())
			sum += r
		}
		if sum > rate || TotalBytes(shapes) < MaxBytes/2 || TotalBytes(shapes) > MaxBytes {
			t.Errorf("rate %v: %d layers of %d bytes sum to %v", rate, len(shapes), TotalBytes(shapes), sum)
		}
	}
}
