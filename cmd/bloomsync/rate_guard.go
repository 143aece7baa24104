package main

import (
	"errors"
	"fmt"

	"github.com/bloomsync/bloomsync"
)

var errFilterFull = errors.New("filter is full and cannot grow")

// rateGuard stops dedupe before a full filter drops new lines at more than its rate.
// Stats can scan megabytes, so it is read only when the keys have increased by 1/256.
type rateGuard struct {
	keysUntilCheck int
	isFixed        bool
}

func (g *rateGuard) checkRate(getStats func() bloomsync.Stats) error {
	if g.keysUntilCheck > 0 {
		return nil
	}
	stats := getStats()
	if stats.Full && stats.FalsePositiveRate > stats.TargetRate {
		return fmt.Errorf("%w: with %s keys in %s its false positive rate is past the target of %s, so it would drop new lines; the rest of the input was not processed",
			errFilterFull, showCount(stats.EstimatedKeys), showSize(stats.Bytes), showRate(stats.TargetRate))
	}
	keyCount := max(stats.EstimatedKeys, stats.Capacity)
	remaining := stats.Capacity - min(stats.Capacity, stats.EstimatedKeys)
	g.keysUntilCheck, g.isFixed = int(min(1<<20, max(1, keyCount/256, remaining/16))), stats.Fixed
	return nil
}

func (g *rateGuard) countAdded(added []bool) {
	for _, isNew := range added {
		if isNew {
			g.keysUntilCheck--
		}
	}
}

// addInChunks calls add for ranges of added, which it fills. Only a fixed filter can be small
// enough to overfill within one block, so only its blocks are split.
func (g *rateGuard) addInChunks(getStats func() bloomsync.Stats, added []bool, add func(from, to int) error) error {
	clear(added)
	for from, to := 0, 0; from < len(added); from = to {
		if err := g.checkRate(getStats); err != nil {
			return err
		}
		if to = len(added); g.isFixed {
			to = min(to, from+g.keysUntilCheck)
		}
		if err := add(from, to); err != nil {
			return err
		}
		g.countAdded(added[from:to])
	}
	return nil
}
