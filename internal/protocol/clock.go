package protocol

import "time"

// Reading is one answer to TIME. Redis gave it between Sent and Received, which are by our clock.
type Reading struct{ Redis, Sent, Received time.Time }

// Clock estimates Redis's time, which windows and deadlines follow, from our own.
// The zero Clock takes the two to agree.
type Clock struct {
	offset    time.Duration // of Redis's clock from ours, at the last reading
	trusted   time.Duration // the last offset that was steady for long enough
	steppedAt time.Time
	readAt    time.Time
	lead      time.Duration // of the stamps seen over our clock
}

const (
	// clockStep is the least change of the offset that is not mere drift.
	clockStep = time.Second
	// clockProbation is how long a step must last before keys are forgotten on account of it.
	clockProbation = time.Minute
)

// Note takes a reading in. A zero one is ignored.
func (c *Clock) Note(r Reading) {
	if r.Redis.IsZero() {
		return
	}
	// The least change that fits the reading, so that a slow reply moves nothing.
	offset := min(max(c.offset, r.Redis.Sub(r.Received)), r.Redis.Sub(r.Sent))
	if (offset - c.offset).Abs() > clockStep {
		c.steppedAt = r.Received
	}
	if (offset-c.trusted).Abs() <= clockStep || r.Received.Sub(c.steppedAt) >= clockProbation {
		c.trusted = offset
	}
	c.offset, c.readAt = offset, r.Received
}

// See keeps later stamps above s, and rising with time.
func (c *Clock) See(s Stamp, now time.Time) {
	c.lead = max(c.lead, s.Time().Sub(now))
}

// Due reports whether the last reading is older than age, and s depends on the time.
func (c *Clock) Due(s *State, now time.Time, age time.Duration) bool {
	return (s.Spec.Window != 0 || s.Deadline != 0) && now.Sub(c.readAt) > age
}

// Moment is the present, by each clock that has a use.
type Moment struct {
	Local    time.Time
	Stamp    Stamp     // for a write
	Redis    time.Time // decides a key's period and a new deadline
	Earliest time.Time // decides what to forget: Redis's time, less a step that may not last
	Latest   time.Time // no clock is later
}

// At returns the Moment at our time now.
func (c *Clock) At(now time.Time) Moment {
	return Moment{
		Local: now, Stamp: Stamp(now.Add(c.lead).UnixMicro()), Redis: now.Add(c.offset),
		Earliest: now.Add(min(c.offset, c.trusted)), Latest: now.Add(max(c.offset, 0)),
	}
}
