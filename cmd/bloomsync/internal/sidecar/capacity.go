package sidecar

import (
	"context"
	"math"

	"github.com/bloomsync/bloomsync"
)

// When a NONSCALING filter is full. No process knows the exact number of keys, and
// half of all estimates are too high, so the estimate alone must not refuse a key.

const errFull = refusal("ERR non scaling filter is full")

// getRoom returns how many new keys may be added before stats must be read again, or 0 if the filter is full.
func getRoom(stats bloomsync.Stats) uint64 {
	// Full allows for 3.5 standard deviations of the estimate or more. Each second condition
	// takes that past 6, and both hold before the rate reaches its target.
	isPastCapacity := stats.Full && (stats.FalsePositiveRate >= 0.95*stats.TargetRate || float64(stats.EstimatedKeys) >= 1.02*float64(stats.Capacity))
	if isPastCapacity || getMinKeyCount(stats) >= stats.Capacity {
		return 0
	}
	return max(1, stats.Capacity/1024, stats.Capacity-min(stats.Capacity, stats.EstimatedKeys))
}

// getMinKeyCount is the set bits divided by the bits of one key: a lower bound, which is exact for a few keys.
func getMinKeyCount(stats bloomsync.Stats) uint64 {
	if stats.Layers != 1 || stats.Fill <= 0 {
		return 0
	}
	unrounded := float64(stats.EstimatedKeys) - 0.5
	return uint64(max(0, math.Ceil(unrounded*stats.Fill/-math.Log1p(-stats.Fill))))
}

// addUntilFull refuses the keys that would take a filter that cannot grow past its rate.
func addUntilFull(ctx context.Context, e *entry, items [][]byte, added []bool) (doneCount int, err error) {
	for doneCount < len(items) {
		rest, room := items[doneCount:], getRoom(e.Stats())
		count := len(rest)
		if uint64(count) > room { // keys that are present need no room
			if doneCount > 0 { // the first pass has validated all items, and this one adds few
				count = int(min(uint64(count), room+16<<10))
			}
			found := make([]bool, count)
			if err := e.Test(ctx, rest[:count], found, true); err != nil {
				return doneCount, err
			}
			for count = 0; count < len(found) && (found[count] || room > 0); count++ {
				room -= uint64(oneIf(!found[count]))
			}
		}
		if count == 0 {
			return doneCount, errFull
		} else if err := e.Add(ctx, rest[:count], added[doneCount:doneCount+count]); err != nil {
			return doneCount, err
		}
		doneCount += count
	}
	return doneCount, nil
}
