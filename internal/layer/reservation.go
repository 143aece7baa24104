package layer

import (
	"runtime"

	"github.com/bloomsync/bloomsync/internal/probe"
)

// A layer keeps its rate only if writers stop when it is full, however many
// have already selected it. Two mechanisms stop them.
//
// The first writer to find the layer full seals it, and single Adds then write
// nothing to it. That leaves only the writes in progress: one key for each thread.
//
// Writes that are too large for that reserve capacity first: batches, and
// concurrent single Adds in a tiny layer. Reserved capacity counts as used, so
// it is still available however long the writer is paused.

// isTiny reports whether one key for each thread is over 1% of what g holds.
func isTiny(g probe.Geometry) bool {
	return 0.7*float64(8*g.Bytes())/float64(g.KeyBits()) < float64(100*runtime.GOMAXPROCS(0))
}

// hasCapacity reports whether the top layer takes more keys when its count is count.
func (l *List) hasCapacity(count int64) bool { return count < l.limitBits-l.top.reserved.Load() }

// reserveCapacity reserves capacity in the top layer for some of n keys, at most a chunk. It
// returns their number, or 0 if there is none, and the bits to release
// after the write. It takes a quarter of what is free, to leave some for others.
func (l *List) reserveCapacity(n int) (keys int, bits int64) {
	top, keyBits := l.top, int64(l.top.geometry.KeyBits())
	if top.table.IsSealed() {
		return 0, 0
	}
	keys = min(n, probe.Chunk)
	if room := l.limitBits - top.table.Count() - top.reserved.Load(); room < 4*keyBits*int64(keys) {
		keys = int(max(1, min(int64(keys), room/(4*keyBits)*top.keysPerCounted)))
	}
	if bits = int64(keys) * keyBits; top.keysPerCounted > 1 {
		bits = bits/top.keysPerCounted + 1
	}
	// Others may have reserved it meanwhile. Only the last key may cross the limit.
	reserved := top.reserved.Add(bits)
	if room := l.limitBits - top.table.Count(); reserved <= room || keys == 1 && reserved == bits && room > 0 {
		return keys, bits
	}
	l.releaseCapacity(bits)
	return 0, 0
}

func (l *List) releaseCapacity(bits int64) { l.top.reserved.Add(-bits) }

// addReserved adds a digest that the top layer has refused, if it has free capacity.
// Its results are those of probe.Table.TryAdd.
func (l *List) addReserved(d probe.Digest) (changed bool, count int64) {
	keys, bits := l.reserveCapacity(1)
	if keys == 0 {
		return false, probe.Refused
	}
	changed, count = l.Tables[0].Add(d)
	l.releaseCapacity(bits)
	return changed, count
}

// finishWrite follows a write to l's top layer that returned count. It returns
// false if the write was refused, or if the list was replaced and the layer may be
// retired. The caller must then write again.
func (s Stack) finishWrite(l *List, count int64) bool {
	if l.hasCapacity(count) {
		return s.list() == l
	}
	table := &l.top.table
	nextCount := table.Count() + int64(l.top.geometry.KeyBits())
	if table.IsEstimating() && nextCount >= l.limitBits {
		table.Recount() // the count includes a margin, so the layer is probably not full
		if l.hasCapacity(table.Count()) && !table.IsSealed() {
			return s.list() == l && count != probe.Refused
		}
	}
	// Sealing again after every refusal could undo each Unseal, and never end.
	if count != probe.Refused || !l.hasCapacity(nextCount) {
		table.Seal() // even if the list was replaced: others may still hold it
	}
	return s.grow(l) && count != probe.Refused
}

// grow appends a layer after l's sealed top, or unseals it if it is not full
// or must take all further keys. It returns false if the list was
// replaced. Writers block here, because no other layer accepts keys.
func (s Stack) grow(l *List) bool {
	if s.list() != l {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.list() != l {
		return false
	}
	if !l.top.table.IsSealed() {
		return true // an earlier waiter has unsealed it
	}
	if l.waitAndCheckFull() {
		s.store(l.withNextLayer())
	}
	if s.list().top == l.top {
		l.top.table.Unseal()
	}
	return true
}

// waitAndCheckFull waits for the reserved writes to the sealed top layer, and reports
// whether it is then full.
func (l *List) waitAndCheckFull() bool {
	for l.top.reserved.Load() != 0 {
		runtime.Gosched()
	}
	if l.top.table.Count() < l.limitBits {
		return false
	}
	// Racing writers overcount. A layer that is nearly full grows anyway, which bounds the number of recounts.
	l.top.Recount()
	return !l.top.table.IsEstimating() && l.top.table.Count() >= l.limitBits-l.limitBits/1024
}
