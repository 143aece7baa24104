package protocol

import (
	"math"
	"time"

	"github.com/bloomsync/bloomsync/internal/layer"
)

// MaxEntryBytes keeps each command to a few milliseconds.
const MaxEntryBytes = 128 << 10

// Need is what must happen before a writer can append.
type Need int

// The needs.
const (
	Nothing     Need = iota
	LargerLayer      // the top one is full
	FreshLayer       // the top one is of another period, or on its way out
	Checkpoint
)

// Room is what a writer may append.
type Room struct {
	Need  Need
	Keys  int   // in the next entry
	Limit int64 // Redis refuses an entry that would take Meta.Written past this
}

// Room decides between appending, growing and waiting, for every writer. The top
// layer held topKeys when Meta.Written was at.
func (m *Meta) Room(topKeys float64, at int64, now Moment) Room {
	width, top := int64(m.Spec.DigestBytes()), m.Top()
	limit := m.logLimit()
	if m.logIsFull() {
		return Room{Need: Checkpoint}
	}
	if top.HasEnded(now.Redis) || top.Born < m.Cutoff || m.inTheFuture(top, now) {
		return Room{Need: FreshLayer}
	}
	layerLimit := at + int64(top.FreeKeys(topKeys))*width
	if layerLimit <= m.Written {
		if m.CanGrow() {
			return Room{Need: LargerLayer}
		}
		layerLimit = math.MaxInt64
	}
	limit = min(limit, layerLimit)
	return Room{Keys: int(max(1, min(limit-m.Written, MaxEntryBytes)/width)), Limit: limit}
}

// Advances times one writer's attempts at a new layer, since it last had room. On a slow link a
// short window's period can end before the writer gets to use the layer that it has begun, every time.
type Advances struct {
	after string // the ID of the top layer
	began time.Time
	lead  time.Duration
}

// maxLead keeps an outage between two attempts from passing for a slow link.
const maxLead = 10 * time.Second

// Next returns [Advance], leading by as long as it took to get top and find it unusable.
func (a *Advances) Next(top Layer, need Need, now time.Time) Edit {
	if a.after != top.ID {
		if a.after != "" {
			a.lead = min(now.Sub(a.began), maxLead)
		}
		a.after, a.began = top.ID, now
	}
	return Advance(top, need, a.lead)
}

// logLimit is the Meta.Written at which writers must wait for a checkpoint.
func (s *State) logLimit() int64 { return s.Written + 2*s.CheckpointBytes() }

func (m *Meta) logIsFull() bool {
	return m.Health == NoLog || m.logLimit()-m.Written < int64(m.Spec.DigestBytes())
}

// growthSpec holds new layers to the rate of a rebuild too, since they outlive it.
func (s *State) growthSpec() layer.Spec {
	spec := s.Spec
	if s.Rebuild.Rate >= layer.MinRate {
		spec.Rate = min(spec.Rate, s.Rebuild.Rate)
	}
	return spec
}

// CanGrow reports whether a larger layer may follow the top one.
func (s *State) CanGrow() bool {
	_, grows := s.nextShape()
	return grows
}

func (s *State) nextShape() (layer.Shape, bool) { return s.growthSpec().NextShape(s.Shapes()) }

// inTheFuture reports whether l was begun while Redis's clock was ahead. It would keep its keys for too long.
func (s *State) inTheFuture(l Layer, now Moment) bool {
	return l.Until > s.Spec.FirstShape(now.Latest.Add(clockStep)).Until
}

// CheckpointBytes is the length of log that calls for a checkpoint.
func (s *State) CheckpointBytes() int64 {
	if s.Mirror {
		return min(max(s.Bytes()/4, 256<<10), 2<<20) // a Remote reads up to twice this for its first lookup
	}
	return max(s.Bytes()/4, 4<<20)
}

// MirrorPeriod is how soon a writer of a mirrored filter checkpoints its keys.
const MirrorPeriod = time.Second

// idleLog is how long without an entry makes a log idle. Every reader that is
// not stalled has then read it.
const idleLog = 2 * time.Second

// checkpointDue weighs the log's memory against the cost of writing the shards.
// idle is the time since the last entry, and age since the last checkpoint.
func (m *Meta) checkpointDue(idle, age time.Duration) bool {
	unsaved := m.Unsaved()
	switch {
	case m.Health == NoLog || unsaved >= m.CheckpointBytes():
		return true
	case idle >= idleLog && m.logIsLarge():
		return true
	}
	period := 5 * time.Second
	if !m.Mirror {
		period += time.Duration(m.Bytes()>>20) * time.Second // at most 1 MiB a second for a trickle
	}
	return unsaved > 0 && age >= period
}

// ShouldTrimAtClose reports whether the log is worth a checkpoint that keeps no entry.
func (m *Meta) ShouldTrimAtClose() bool { return m.Unsaved()+m.Retained > max(m.Bytes()/8, 16<<10) }

// hasFewUnsavedKeys reports whether setting their bits one by one costs less than sending all shards.
func (m *Meta) hasFewUnsavedKeys() bool {
	return m.Unsaved()/int64(m.Spec.DigestBytes())*int64(m.Top().KeyBits())*BytesPerSetBit < int64(m.Top().Bytes())
}

// BytesPerSetBit is the part of a whole shard that takes as long to send as one bit to set.
const BytesPerSetBit = 32

// logIsLarge reports whether the log is worth trimming to its end. A smaller one
// stays, and lets a replica that was briefly cut off catch up without a reload.
func (m *Meta) logIsLarge() bool { return m.Unsaved()+m.Retained > m.Bytes()/64 }
