package probe

import (
	"math"
	"sync/atomic"
)

// Line is the unit of memory that one probe touches.
type Line [8]atomic.Uint64

// Chunk is the most digests that one batch call takes. It bounds stack buffers
// and the time spent in assembly, which the scheduler cannot interrupt.
const Chunk = 256

// Table is lines and their geometry. Copies share the lines. Its methods are
// safe for concurrent use.
type Table struct {
	lines              []Line
	geometry           Geometry
	unusedWordPatterns *[16]pattern // nil when a key has a bit in every word
	counted            uint64       // set bits are counted in the lines below this one
	writers            *writerState
}

// writerState is what the writers of a table share. The padding gives it cache lines of its own.
type writerState struct {
	// refusesConcurrentAdds never changes once the table is in use.
	refusesConcurrentAdds bool
	_                     [LineBytes - 1]byte
	writerLock
	setBitCounter
}

// NewTable returns a table of geometry g over empty lines. It counts the set bits of the first
// countedShards shards.
func NewTable(g Geometry, lines []Line, countedShards int) Table {
	t := Table{lines: lines[:g.Lines()], geometry: g, counted: uint64(countedShards) * uint64(g.ShardLines), writers: new(writerState)}
	if g.Bits < 8 {
		t.unusedWordPatterns = &unusedWordPatterns[g.Bits]
	}
	return t
}

// Add sets d's bits and reports whether any was clear. It also returns Count,
// or 0 if it has not increased it. It may wait for the writer lock.
func (t *Table) Add(d Digest) (changed bool, count int64) {
	if isAccelerated() {
		if changed, count = addAsm(t, d.Lo, d.Hi); count != declined {
			return changed, count
		}
	}
	var result [1]bool
	count = t.addBatch([]Digest{d}, result[:])
	return result[0], count
}

// Set is Add for a table whose writers all hold one lock. It does not update Count.
func (t *Table) Set(d Digest) {
	if isAccelerated() {
		setAsm(t, d.Lo, d.Hi)
	} else {
		t.addGo(d)
	}
}

// Refused is the count of a TryAdd that has written nothing. It exceeds every limit.
const Refused int64 = math.MaxInt64

// TryAdd is Add, except that it enters atomic mode instead of waiting for the writer
// lock, and that it can be refused: see Seal and RefuseConcurrentAdds.
func (t *Table) TryAdd(d Digest) (changed bool, count int64) {
	for w := t.writers; ; {
		if isAccelerated() {
			if changed, count = addAsm(t, d.Lo, d.Hi); count != declined {
				return changed, count
			}
		} else if w.state.Load()&(atomicMode|sealed) == atomicMode {
			changed, counted := t.addGo(d)
			return changed, w.addSampledBits(d, counted)
		}
		switch {
		case w.refusesConcurrentAdds && t.testGo(d, int(t.geometry.Probes)):
			return false, 0
		case w.refusesConcurrentAdds || w.hasFlag(sealed):
			return false, Refused
		case w.enterAtomicMode():
			t.recountUntilDone() // which starts the sampling
		}
	}
}

// Seal makes TryAdd write nothing, until Unseal. The other writes ignore it.
func (t *Table) Seal() { t.writers.state.Or(sealed) }

// Unseal undoes Seal.
func (t *Table) Unseal() { t.writers.state.And(^sealed) }

// IsSealed reports whether the table is sealed.
func (t *Table) IsSealed() bool { return t.writers.hasFlag(sealed) }

// SealedView returns a sealed table over t's lines. t's own writers are not affected.
func (t *Table) SealedView() Table {
	view := *t
	view.writers = new(writerState)
	view.Seal()
	return view
}

// RefuseConcurrentAdds makes TryAdd set bits only while it holds the writer lock
// exclusively, which only the assembly does. Call it before the table is in use.
func (t *Table) RefuseConcurrentAdds() { t.writers.refusesConcurrentAdds = true }

// AddBatch adds at most Chunk digests, in order, and gives Add's results. Other
// batches wait while it writes, so call PrefetchForWrite first.
func (t *Table) AddBatch(digests []Digest, changed *[Chunk]bool) (count int64) {
	return t.addBatch(digests, changed[:max(1, len(digests))])
}

func (t *Table) addBatch(digests []Digest, changed []bool) (count int64) {
	w := t.writers
	if !isAccelerated() {
		return w.addBits(t.addBatchGo(digests, changed))
	}
	for retry := true; retry; retry = w.waitForUnlock() {
		if count = t.addBatchExclusive(digests, &changed[0]); count != declined {
			return count
		}
	}
	if w.state.Load()&(atomicMode|exclusiveHolder) != atomicMode {
		w.lockShared()
		defer w.unlockShared()
	}
	return w.addBits(addBatchAtomicallyAsm(t, digests, &changed[0]))
}

// cachedLines is the size of a table that fits in the L2 cache, where prefetching gains nothing.
const cachedLines = 8192

// Prefetch starts to load the first probes lines of each digest.
func (t *Table) Prefetch(digests []Digest, probes int) {
	if isAccelerated() && len(t.lines) > cachedLines {
		prefetchAsm(t, digests, probes)
	}
}

// PrefetchForWrite starts to load all lines of each digest, in the exclusive cache state.
func (t *Table) PrefetchForWrite(digests []Digest) {
	if isAccelerated() {
		prefetchForWriteAsm(t, digests, int(t.geometry.Probes))
	}
}

// Or sets the bits that src, of the same geometry, has.
func (t *Table) Or(src *Table) { t.combine(src, orExclusiveAsm, orGo) }

// And clears the bits that src, of the same geometry, lacks.
func (t *Table) And(src *Table) { t.combine(src, andExclusiveAsm, andGo) }

func (t *Table) combine(src *Table, exclusively func(*Table, *Line, *Line, int) int64, atomically func(dst, src []Line)) {
	done := 0
	for isAccelerated() && done < len(t.lines) {
		n := min(Chunk, len(t.lines)-done)
		if exclusively(t, &t.lines[done], &src.lines[done], n) == declined {
			break
		}
		done += n
	}
	t.Edit(func() { atomically(t.lines[done:], src.lines[done:]) })
}

// Edit runs change, which may write the lines atomically, and then recounts.
func (t *Table) Edit(change func()) {
	t.writers.lockShared()
	defer t.writers.unlockShared()
	change()
	t.recountUntilDone()
}

// isCheapToProbe reports whether all of a key's lines cost less than selecting the keys that need them.
func (t *Table) isCheapToProbe() bool { return t.geometry.Probes <= 2 && len(t.lines) <= cachedLines }

func (t *Table) testPrefetched(digests []Digest, found []bool) {
	if t.isCheapToProbe() {
		t.testLines(digests, found, int(t.geometry.Probes))
		return
	}
	// The first line rejects nearly every absent key; load the others only for the rest.
	if t.testLines(digests, found, 1); t.geometry.Probes > 1 {
		t.testRemainingProbes(digests, found)
	}
}

func (t *Table) testRemainingProbes(digests []Digest, found []bool) {
	var s subset
	s.gather(digests, found, true)
	t.Prefetch(s.digests[:s.n], int(t.geometry.Probes))
	t.testLines(s.digests[:s.n], s.found[:], int(t.geometry.Probes))
	s.scatter(found)
}

// subset is the part of a chunk that still needs a result.
type subset struct {
	digests [Chunk]Digest
	found   [Chunk]bool
	origin  [Chunk]uint8
	n       int
}

func (s *subset) gather(digests []Digest, found []bool, selected bool) {
	n := 0
	for i, d := range digests {
		// Storing first keeps the loop free of a branch that cannot be predicted.
		s.digests[uint8(n)], s.origin[uint8(n)] = d, uint8(i)
		keep := 0
		if found[i] == selected {
			keep = 1
		}
		n += keep
	}
	s.n = n
}

func (s *subset) scatter(found []bool) {
	for i, origin := range s.origin[:s.n] {
		found[origin] = s.found[i]
	}
}
