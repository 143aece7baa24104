package protocol

import (
	"time"
)

// A key is flushed before its row is committed, so a scan can miss it. Redis
// therefore keeps two short lists of digests, which a rebuild adds to its scan:
// the recent keys, and those that an Insert has pinned until its commit returns.

const (
	// RecentLife is how long a key counts as recent.
	RecentLife = time.Hour
	// leastReach is the age up to which a rebuild keeps a key even if the list has lost it. It waits instead.
	leastReach = time.Minute
)

// Remember tells an append to put its keys on the recent list. The zero Remember does not.
type Remember struct {
	Bytes int64 // the list has two halves, each of at most this size
	From  Stamp // older keys can go
	Until int64 // when the list expires, in Unix ms
}

// Remember is for a writer that has stated g. One that has stated a period has no need of the list.
func (s *State) Remember(g Grace, now Moment) Remember {
	if g.Stated || s.Spec.Window != 0 {
		return Remember{}
	}
	return Remember{max(s.Bytes()/4, 4<<20), now.Stamp.Add(-RecentLife), s.expiryBy(now.Latest.Add(RecentLife))}
}

// FirstRecent is the stamp of the oldest key that a scan keeps.
func (s Scans) FirstRecent(now Moment) Stamp { return max(s.RecentFrom, now.Stamp.Add(-RecentLife)) }

// expiryBy is t in Unix ms, or the filter's deadline if that is sooner.
func (s *State) expiryBy(t time.Time) int64 {
	if s.Deadline != 0 {
		return min(s.Deadline, t.UnixMilli())
	}
	return t.UnixMilli()
}

// RecentAction is what a commit does to the recent list.
type RecentAction string

// The recent actions.
const (
	KeepRecent   RecentAction = ""
	ForgetRecent RecentAction = "forget" // its keys were removed
	GapInRecent  RecentAction = "gap"    // keys have come back without passing through it
)

// ExtraWait is how long a rebuild must wait, if the recent list lacks keys from up to the stamp gap.
func ExtraWait(gap Stamp, now Moment) time.Duration {
	return gap.Add(leastReach).Time().Sub(now.Stamp.Time())
}

// Pins are kept in one hash for each hour, which expires an hour after its own.
// So those of a process that has died go by themselves.

// PinHour names the hash for a pin that is made now.
func PinHour(now time.Time) int64 { return now.Unix() / 3600 }

// PinHours names all hashes that can hold pins, allowing for clocks that differ.
func PinHours(now time.Time) []int64 {
	return []int64{PinHour(now) - 1, PinHour(now), PinHour(now) + 1}
}

// PinExpiry is when the hash for a pin that is made now expires, in Unix ms.
func (s *State) PinExpiry(now Moment) int64 {
	end := time.Unix((PinHour(now.Local)+2)*3600, 0)
	return s.expiryBy(end.Add(now.Latest.Sub(now.Local)))
}
