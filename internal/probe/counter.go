package probe

import (
	"math"
	"math/bits"
	"sync/atomic"
)

// A setBitCounter counts a table's set bits, so that writers can stop at a limit.
//
// Contention on one counter would cost concurrent single Adds more than the rest
// of their work. So far below the limit, one key in 2^shift increments it, by that
// many times its bits, and the count includes a margin for the sampling error. When
// that reaches the limit the bits are counted again, and a smaller shift is chosen
// for the remaining capacity. The last few hundred keys are all counted.
type setBitCounter struct {
	plan  atomic.Int64 // the shift, the flag estimating, and a correction to added
	limit atomic.Int64
	_     [LineBytes - 24]byte // every Add reads plan and the writerLock, and some write added
	added atomic.Int64
	_     [LineBytes - 8]byte
}

// Parts of setBitCounter.plan.
const (
	shiftBits       = 0xff
	estimating      = 1 << 8
	correctionShift = 9
)

const (
	maxShift = 6
	// minSamples in the remaining capacity keep the margin under 40% of it.
	minSamples = 256
	// deviations leaves a chance of 1e-8 that the count is too low.
	deviations = 6
)

func (c *setBitCounter) loadCount() int64 { return c.added.Load() + c.plan.Load()>>correctionShift }

// addBits returns the count, or 0 if counted is.
func (c *setBitCounter) addBits(counted int) int64 {
	if counted == 0 {
		return 0
	}
	return c.added.Add(int64(counted)) + c.plan.Load()>>correctionShift
}

// addSampledBits is addBits for a single Add in atomic mode.
func (c *setBitCounter) addSampledBits(d Digest, counted int) int64 {
	shift := c.plan.Load() & shiftBits
	if d.Lo&(1<<shift-1) != 0 {
		return 0
	}
	return c.addBits(counted << shift)
}

// Count returns at least the set bits in the counted shards. It is close to
// their number unless the table is estimating.
func (t *Table) Count() int64 { return t.writers.loadCount() }

// IsEstimating reports whether Count is based on a sample.
func (t *Table) IsEstimating() bool { return t.writers.plan.Load()&estimating != 0 }

// SetBits is Count without the margin. It may have to read the counted shards.
func (t *Table) SetBits() int64 {
	if t.IsEstimating() {
		return t.scanSetBits()
	}
	return t.Count()
}

func (t *Table) scanSetBits() int64 {
	n := 0
	for i := range t.lines[:t.counted] {
		l := &t.lines[i]
		n += bits.OnesCount64(l[0].Load()) + bits.OnesCount64(l[1].Load()) + bits.OnesCount64(l[2].Load()) + bits.OnesCount64(l[3].Load()) +
			bits.OnesCount64(l[4].Load()) + bits.OnesCount64(l[5].Load()) + bits.OnesCount64(l[6].Load()) + bits.OnesCount64(l[7].Load())
	}
	return int64(n)
}

// SetLimit gives the Count at which the table's writers will stop. Without one, nothing is sampled.
func (t *Table) SetLimit(limit int64) {
	if t.writers.limit.Swap(limit) != limit && t.writers.hasFlag(atomicMode) {
		t.recountUntilDone()
	}
}

// Recount reads the count from the bits, unless a racing call does so first.
// It takes no lock. Bits that are set meanwhile may be counted twice.
func (t *Table) Recount() (done bool) {
	c := &t.writers.setBitCounter
	old := c.plan.And(^shiftBits) &^ shiftBits // meanwhile, every key is counted
	added := c.added.Load()
	set := t.scanSetBits()
	plan := (set - added) << correctionShift
	freeBits, keyBits := min(c.limit.Load(), int64(t.counted)*LineBits)-set, int64(t.geometry.KeyBits())
	if samples := freeBits / keyBits / minSamples; samples >= 2 && t.writers.hasFlag(atomicMode) {
		shift := min(maxShift, int64(bits.Len64(uint64(samples))-1))
		margin := int64(deviations * math.Sqrt(float64(freeBits*keyBits<<shift)))
		plan += margin<<correctionShift | estimating | shift
	}
	return c.plan.CompareAndSwap(old, plan)
}

// recountUntilDone is for after a change that a racing Recount may have missed.
func (t *Table) recountUntilDone() {
	for !t.Recount() {
	}
}
