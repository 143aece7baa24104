package layer

import (
	"math"
	"time"
)

// A window is divided into periods on a grid that starts at the Unix epoch, so
// that filters built separately have the same ones. A layer takes the keys of one
// period and is kept for four more. A period is a little over a quarter of the
// window; the excess lets a rotation come late without shortening a key's life.
const (
	keptPeriods   = 4
	periodPercent = 26
)

func (s Spec) periodMillis() int64 {
	return int64((s.Window/100*periodPercent + time.Millisecond - 1) / time.Millisecond)
}

// livePeriods is how many periods share the rate and the memory.
func (s Spec) livePeriods() uint64 {
	if s.Window == 0 {
		return 1
	}
	return keptPeriods + 1
}

func (s Spec) periodCapacity() uint64 {
	if s.Window == 0 {
		return s.Capacity
	}
	return uint64(math.Ceil(float64(s.Capacity) * periodPercent / 100))
}

func (s Spec) periodEnd(now time.Time) int64 {
	if s.Window == 0 {
		return 0
	}
	return (now.UnixMilli()/s.periodMillis() + 1) * s.periodMillis()
}

// Expiry is when the layer's keys expire. The filter must have a window.
func (s Spec) Expiry(shape Shape) time.Time {
	return time.UnixMilli(shape.Until + keptPeriods*s.periodMillis())
}

// HasExpired reports whether the layer's keys have expired at now.
func (s Spec) HasExpired(shape Shape, now time.Time) bool {
	return s.Window != 0 && !now.Before(s.Expiry(shape))
}

// HasEnded reports whether the layer's period is over, so that it takes no more keys.
func (s Shape) HasEnded(now time.Time) bool { return s.Until != 0 && now.UnixMilli() >= s.Until }

// extendLatePeriod moves the layers whose period ends at until to the present
// period, if a key that was added to them now would expire before its window ends.
func (s Spec) extendLatePeriod(layers []Layer, until int64, now time.Time) (extended bool) {
	for i, l := range layers {
		if l.Until == until && s.HasExpired(l.Shape, now.Add(s.Window)) {
			layers[i].Until, extended = s.periodEnd(now), true
		}
	}
	return extended
}
