package probe

import (
	"runtime"
	"sync/atomic"
)

// A writerLock lets an uncontended writer skip the atomic instructions, which are most of an Add on amd64.
//
// The assembly acquires it with one compare-and-swap, writes whole lines with
// plain stores, and releases it, all in one call that Go cannot preempt. Batches
// wait for it. The first single Add that finds it held waits for that call and
// enters atomic mode permanently: from then on all writers use atomic instructions,
// and none waits. Readers ignore the lock. The portable kernels always use atomic ORs.
type writerLock struct{ state atomic.Int64 }

// Fields of writerLock.state. The exclusive holder unlocks by storing the low byte.
const (
	exclusiveHolder = 1
	atomicMode      = 1 << 8
	sealed          = 1 << 9  // like any other bit, it keeps the assembly from acquiring the lock
	sharedHolder    = 1 << 10 // counts the atomic writes in progress outside atomic mode
)

func (l *writerLock) hasFlag(mask int64) bool { return l.state.Load()&mask != 0 }

// lockShared blocks exclusive holders until unlockShared.
func (l *writerLock) lockShared() {
	l.state.Add(sharedHolder)
	l.waitForExclusiveHolder()
}

func (l *writerLock) unlockShared() { l.state.Add(-sharedHolder) }

// enterAtomicMode reports whether this call has changed the mode.
func (l *writerLock) enterAtomicMode() (isFirst bool) {
	isFirst = !l.hasFlag(atomicMode) && l.state.Or(atomicMode)&atomicMode == 0
	l.waitForExclusiveHolder()
	return isFirst
}

// waitForUnlock reports whether another attempt to lock exclusively can succeed.
func (l *writerLock) waitForUnlock() bool {
	l.waitForExclusiveHolder()
	return !l.hasFlag(^exclusiveHolder)
}

func (l *writerLock) waitForExclusiveHolder() {
	const spinCount = 1024 // about as long as a chunk takes, unless its thread is descheduled
	for i := 0; l.hasFlag(exclusiveHolder); i++ {
		if i > spinCount {
			runtime.Gosched()
		}
	}
}
