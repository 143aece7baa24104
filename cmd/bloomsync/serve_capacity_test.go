//go:build unix

package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/bloomsync/bloomsync/internal/expect"
)

// countAddedUntilFull adds keys in batches, and returns the number of 1 replies before the first "full".
func (r *runningServe) countAddedUntilFull(name string, keys []string) (addedCount int) {
	r.t.Helper()
	for batch := range slices.Chunk(keys, 50_000) {
		replies, err := r.Do(r.t.Context(), words("bf.madd "+name+" "+strings.Join(batch, " "))...).Slice()
		expect.OK(r.t, err)
		for _, reply := range replies {
			if err, failed := reply.(error); failed && strings.Contains(err.Error(), "is full") {
				return addedCount
			} else if isNew, _ := reply.(bool); isNew {
				addedCount++
			}
		}
	}
	r.t.Fatalf("%s accepted all %d keys", name, len(keys))
	return 0
}

func TestServe_NonScalingFilterHoldsItsCapacityAndKeepsItsRate(t *testing.T) {
	onBothStores(t, func(t *testing.T, s *shell, store string) {
		r, capacities, repeatCount := s.serve(store), []int{1, 10, 100, 3000}, 2
		if !testing.Short() {
			capacities, repeatCount = append(capacities, 400_000), 6
		}
		for _, capacity := range capacities {
			for _, rate := range []float64{0.01, 1e-6} {
				for i := range repeatCount {
					name := fmt.Sprintf("f-%d-%v-%d", capacity, rate, i)
					r.wants(fmt.Sprintf("bf.reserve %s %v %d nonscaling", name, rate, capacity), "OK")
					if addedCount := r.countAddedUntilFull(name, expect.Named(name, capacity*11/10+50)); addedCount < capacity {
						t.Errorf("%s is full after %d keys", name, addedCount)
					}
					if store != "." { // only a file's report has the exact rate
						continue
					}
					if actual := s.info(name + ".bloom").Rate; actual > rate {
						t.Errorf("%s has rate %v when it is full", name, actual)
					}
				}
			}
		}
	})
}
