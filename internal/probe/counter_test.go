package probe

import (
	"math/rand/v2"
	"testing"
)

func TestCount_SampleIsUpperBoundAndEndsExact(t *testing.T) {
	forEachKernelSet(t, func(t *testing.T) {
		for seed, g := range []Geometry{{1, 2000, 1, 8}, {1, 300, 1, 8}, {1, 2000, 3, 8}, {1, 500, 1, 2}, {4, 500, 2, 4}} {
			table, rng := newTestTable(g), rand.New(rand.NewPCG(uint64(seed), 6))
			limit := int64(table.counted) * LineBits / 2
			table.SetLimit(limit)
			if table.writers.enterAtomicMode() {
				table.Recount()
			}
			keys, raised, recounts := 0, 0, 0
			for ; table.Count() < limit; keys++ {
				if _, count := table.TryAdd(Digest{rng.Uint64(), rng.Uint64()}); count != 0 {
					raised++
				}
				if keys%500 == 0 && (table.Count() < table.scanSetBits() || table.SetBits() != table.scanSetBits()) {
					t.Fatalf("%+v: %d bits count as %d, and read as %d", g, table.scanSetBits(), table.Count(), table.SetBits())
				}
				if table.Count() >= limit && table.IsEstimating() {
					table.Recount()
					recounts++
				}
			}
			if set := table.scanSetBits(); set != table.Count() || set >= limit+int64(g.KeyBits()) {
				t.Errorf("%+v: it ended with %d bits, counted as %d, for a limit of %d", g, set, table.Count(), limit)
			}
			if raised > keys/6 || recounts > 8 {
				t.Errorf("%+v: %d of %d keys raised the counter, with %d recounts", g, raised, keys, recounts)
			}
		}
	})
}
