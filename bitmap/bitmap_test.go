package bitmap_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/bits-and-blooms/bitset"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/bitmap"
	"github.com/bloomsync/bloomsync/internal/expect"
)

func of(size uint64, ids ...uint64) *bitmap.Bitmap {
	b := expect.Must(bitmap.New(size))
	for _, id := range ids {
		if err := b.Set(id); err != nil {
			panic(err)
		}
	}
	return b
}

func randomIDs(rng *rand.Rand, size uint64, n int) []uint64 {
	ids := []uint64{0, size - 1}
	for range n {
		ids = append(ids, rng.Uint64N(size))
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

func wantIDs(t *testing.T, b *bitmap.Bitmap, want []uint64) {
	t.Helper()
	if got := slices.Collect(b.All()); !slices.Equal(got, want) || b.Count() != uint64(len(want)) {
		t.Fatalf("got %d IDs, counted as %d, want %d", len(got), b.Count(), len(want))
	}
}

func TestAgainstAList(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	for _, size := range []uint64{1, 7, 63, 64, 65, 128, 365} {
		ids := randomIDs(rng, size, int(size))
		b := of(size, ids...)
		expect.OK(t, b.Clear(ids[len(ids)/2]))
		ids = slices.Delete(ids, len(ids)/2, len(ids)/2+1)
		wantIDs(t, b, ids)
		wantIDs(t, expect.Must(bitmap.FromBitSet(b.BitSet())), ids)
		for first := range size + 2 {
			from, has := slices.BinarySearch(ids, first)
			if b.Get(first) != has || b.BitSet().Test(uint(first)) != has {
				t.Fatalf("size %d: Get(%d) is wrong", size, first)
			}
			for end := range size + 2 {
				if to, _ := slices.BinarySearch(ids, end); b.CountRange(first, end) != uint64(max(0, to-from)) {
					t.Fatalf("size %d: CountRange(%d, %d) is wrong", size, first, end)
				}
			}
		}
	}
}

func TestAlgebraOfDifferentSizes(t *testing.T) {
	small, large, none := of(10, 1, 2, 3), of(200, 2, 3, 150), new(bitmap.Bitmap)
	wantIDs(t, small.And(large, of(5, 3)), []uint64{3})
	wantIDs(t, large.And(small), []uint64{2, 3})
	wantIDs(t, none.Or(large, small), []uint64{1, 2, 3, 150})
	wantIDs(t, large.AndNot(small, none), []uint64{150})
	wantIDs(t, none.And(none), nil)
	wantIDs(t, small, []uint64{1, 2, 3})
	expect.OK(t, small.And(large).Set(199))
}

func TestLimits(t *testing.T) {
	expect.Error(t, expect.ErrorOf(bitmap.New(math.MaxUint64)), bloomsync.ErrTooLarge)
	expect.Error(t, of(10).Set(10), bloomsync.ErrTooLarge)
	expect.Error(t, of(10).Clear(math.MaxUint64), bloomsync.ErrTooLarge)
	if bytes := 8 * len(of(100e6).BitSet().Words()); bytes != 12.5e6 {
		t.Errorf("100 million IDs take %d bytes", bytes)
	}
	wantIDs(t, expect.Must(bitmap.FromBitSet(new(bitset.BitSet))), nil)
}

func TestNeighboursDoNotUndoEachOther(t *testing.T) {
	b := of(64)
	var wg sync.WaitGroup
	for id := range uint64(8) {
		wg.Go(func() {
			for range 2000 {
				if b.Set(id) != nil || !b.Get(id) || b.Clear(id) != nil || b.Get(id) {
					t.Errorf("ID %d was undone", id)
					return
				}
			}
		})
	}
	wg.Wait()
}

// Daily, weekly and consecutive-day active users.
func Example() {
	week := make([]*bitmap.Bitmap, 7)
	for day, users := range [][]uint64{{1, 2, 3}, {1, 2}, {1, 4}, {1}, {1, 5, 6}, {1, 5, 6}, {1, 5, 7}} {
		week[day], _ = bitmap.New(1_000_000) // or bitmap.Load, of a key kept with SETBIT
		for _, user := range users {
			if err := week[day].Set(user); err != nil {
				panic(err)
			}
		}
	}
	today := week[6]
	fmt.Println("today:", today.Count())
	fmt.Println("this week:", today.Or(week[:6]...).Count())
	fmt.Println("three days running:", slices.Collect(today.And(week[5], week[4]).All()))
	fmt.Println("first seen today:", slices.Collect(today.AndNot(week[:6]...).All()))
	// Output:
	// today: 3
	// this week: 7
	// three days running: [1 5]
	// first seen today: [7]
}
