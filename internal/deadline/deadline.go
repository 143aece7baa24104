// Package deadline checks a deadline in a few nanoseconds, for lookups that cannot rely on a timer:
// in a process that resumes after a freeze, they can run before it fires.
package deadline

import (
	"sync/atomic"
	"time"
)

// Deadline is safe for concurrent use. The zero Deadline never passes.
type Deadline struct {
	at atomic.Pointer[time.Time]
	// checkedTick is the processor's counter when at was last seen to be more than margin away.
	checkedTick atomic.Uint64
}

const (
	// ticksPerCheck is under a millisecond at 3 GHz, and under margin at any frequency from 100 MHz on. So the counter needs no calibration.
	ticksPerCheck = 1 << 21
	margin        = 25 * time.Millisecond
)

// Extend moves the deadline to at, which must not be earlier.
func (d *Deadline) Extend(at time.Time) {
	if old := d.at.Load(); old == nil || at.After(*old) {
		d.at.Store(new(at))
	}
}

// HasPassed reports whether the deadline has come.
func (d *Deadline) HasPassed() bool { return d.at.Load() != nil && d.checkCounter() }

func (d *Deadline) checkCounter() (hasPassed bool) {
	tick := readCounter()
	if hasCounter && tick-d.checkedTick.Load() < ticksPerCheck { // a counter that steps back wraps around
		return false
	}
	remaining := time.Until(*d.at.Load())
	if hasCounter && remaining > margin {
		d.checkedTick.Store(tick)
	}
	return remaining <= 0
}
