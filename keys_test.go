package bloomsync_test

import (
	"maps"
	"slices"
	"testing"
	"uuid"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
)

func checkArrayKeys[K uuid.UUID | [20]byte | [32]byte](t *testing.T, rate float64) {
	arrays, texts := filtertest.NewArrayKeys[K](600)
	f, found := expect.Must(bloomsync.New[K](1000, rate)), make([]bool, len(arrays))
	allocations := testing.AllocsPerRun(allocationRuns, func() {
		f.AddBatch(arrays[2:])
		f.Add(arrays[0])
		f.AddIfNew(arrays[1])
		f.TestBatch(arrays, found)
		found[0] = f.Test(arrays[0])
	})
	if allocations > 0 || slices.Contains(found, false) {
		t.Errorf("%T: %v allocations, %d of %d keys found", arrays[0], allocations, expect.CountTrue(found), len(found))
	}
	if !slices.Equal(expect.Must(f.MarshalBinary()), expect.Must(filtertest.NewFilter(texts, 1000, rate).MarshalBinary())) {
		t.Errorf("%T: the filter differs from one built from the same bytes as strings", arrays[0])
	}
}

func TestKeys_ArrayEqualsItsBytes(t *testing.T) {
	for _, rate := range []float64{0.001, 1e-9} {
		checkArrayKeys[uuid.UUID](t, rate)
		checkArrayKeys[[20]byte](t, rate)
		checkArrayKeys[[32]byte](t, rate)
	}
}

func TestAddAll_AcceptsMapKeysAndEmptyIterator(t *testing.T) {
	ids := expect.Must(bloomsync.New[int](100, 1e-6))
	ids.AddAll(maps.Keys(map[int]string{1: "", 2: ""}))
	ids.AddAll(slices.Values([]int(nil)))
	if !ids.Test(1) || !ids.Test(2) || ids.Test(3) {
		t.Errorf("keys 1, 2, 3 test %v, %v, %v, expected true, true, false", ids.Test(1), ids.Test(2), ids.Test(3))
	}
}
