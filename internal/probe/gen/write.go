package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// The kernels that write. Their results are those of probe.Table.TryAdd, or declined.

func (t table) writers() Mem { return Mem{Base: t.load(tableWriters, MOVQ)} }

// jumpUnlessLockable jumps if the writer lock is in atomic mode or sealed, or has a shared holder.
func jumpUnlessLockable(writers Mem, target LabelRef) {
	CMPB(writers.Offset(lockState+1), U8(0)) // the low byte was just stored, and would stall a wider load
	JNE(target)
}

// withExclusiveLock ends a function with write, run inside the table's writer lock, or jumps to
// contended. write returns the new bits that count.
func (t table) withExclusiveLock(contended LabelRef, write func() (counted reg.Register)) {
	writers := t.writers()
	jumpUnlessLockable(writers, contended)
	lockExclusively(writers, contended)
	counted := write()
	unlockAndReturnCount(t.writers(), counted)
}

func lockExclusively(writers Mem, contended LabelRef) {
	owner := copyOf(U32(exclusiveHolder))
	XORL(reg.EAX, reg.EAX)
	lock()
	CMPXCHGQ(owner, writers.Offset(lockState))
	JNE(contended)
}

func unlockAndReturnCount(writers Mem, counted reg.Register) {
	added := copyOf(writers.Offset(counterAdded))
	ADDQ(counted, added)
	MOVQ(added, writers.Offset(counterAdded))
	MOVB(U8(0), writers.Offset(lockState))
	correct(added, copyOf(writers.Offset(counterPlan)))
	TESTQ(counted, counted)
	CMOVQEQ(counted, added)
	returnCount(added)
}

// correct turns what the counter has added into its count. It clobbers plan.
func correct(added, plan reg.Register) {
	SARQ(U8(planCorrectionShift), plan)
	ADDQ(plan, added)
}

func returnCount(count reg.Register) {
	Store(count, Return("count"))
	RET()
}

func declineAt(label LabelRef) {
	emitLabel(label)
	returnCount(copyOf(I32(declined)))
}

// dropUncounted zeroes n unless d lies in a counted shard.
func (t table) dropUncounted(d digest, n reg.Register) {
	none := zero()
	CMPQ(scale(d.lo, t.lineCount), t.field(tableCounted))
	CMOVQCC(none, n)
}

// addOne ends a function with TryAdd, for a table that is free or already shared.
func addOne(t table, d digest, decline LabelRef, returnsChanged bool) {
	t.testOneLine(t.probes())
	unless(JNZ, func() {
		t := t
		t.oneLine = true
		addOneIn(t, d, decline, returnsChanged)
	})
	addOneIn(t, d, decline, returnsChanged)
}

func addOneIn(t table, d digest, decline LabelRef, returnsChanged bool) {
	// Locked instructions would wait for the lines one by one.
	first := t.first(d)
	prefetchToWrite(first.line)
	t.others(d, nil, func(s location) { prefetchToWrite(s.line) })
	write := func(l setter) reg.Register {
		newBits := zero()
		if t.oneLine {
			l.set(first, newBits)
		} else {
			t.all(d, func(s location) { l.set(s, newBits) })
		}
		l.emitEpilogue()
		if returnsChanged {
			TESTQ(newBits, newBits)
			SETNE(returnValue("changed"))
		}
		return newBits
	}
	writeAndCount := func(l setter) reg.Register {
		newBits := write(l)
		t.dropUncounted(d, newBits)
		return newBits
	}
	notExclusive := newLabel("notExclusive")
	t.withExclusiveLock(notExclusive, func() reg.Register {
		counted := GP64()
		in := func(set instructionSet) func() { return func() { MOVQ(writeAndCount(linesIn(set)), counted) } }
		testAVX512()
		either(JEQ, in(avx512), in(avx2))
		return counted
	})

	emitLabel(notExclusive)
	writers, sampled := t.writers(), newLabel("sampled")
	state := copyOf(writers.Offset(lockState))
	ANDQ(U32(exclusiveHolder|atomicMode|sealed), state)
	CMPQ(state, U32(atomicMode))
	JNE(decline)
	plan := copyOf(writers.Offset(counterPlan))
	BZHIQ(plan, d.lo, GP64())
	JZ(sampled)
	if t.oneLine {
		CMPQ(t.lineCount, U32(uncachedLines))
		unless(JB, func() {
			write(atomicWords{newHalfLines()})
			returnCount(zero())
		})
	}
	write(atomicLines{isCountBoolean: true})
	returnCount(zero())

	emitLabel(sampled)
	savedPlan := AllocLocal(8)
	MOVQ(plan, savedPlan)
	counted := writeAndCount(atomicLines{})
	TESTQ(counted, counted)
	unless(JZ, func() {
		writers := t.writers()
		SHLXQ(copyOf(savedPlan), counted, counted)
		added := copyOf(counted)
		lock()
		XADDQ(added, writers.Offset(counterAdded))
		ADDQ(added, counted)
		correct(counted, copyOf(writers.Offset(counterPlan)))
	})
	returnCount(counted)
}

// addKeyExclusively emits the usual Add: one line, and no other writer. Successive calls overlap
// only as far as their instructions fit in the reorder buffer, so it has no frame and no other case.
func addKeyExclusively(kind keyKind) {
	TEXT("Add"+kind.name, NOSPLIT, kind.signature("(count int64)"))
	view, other := Mem{Base: parameter("v")}, newLabel("other")
	writers := Mem{Base: copyOf(view.Offset(viewOneLineWriters))}
	jumpUnlessLockable(writers, other)
	kind.hash(view, other, func(d digest, _ instructionSet) {
		t := table{oneLine: true, lines: view.Offset(viewTop + tableLines)}
		index, isCounted := scale(d.lo, view.Offset(viewTop+tableLineCount)), GP64()
		CMPQ(index, view.Offset(viewTop+tableCounted))
		SBBQ(isCounted, isCounted)
		first := location{t, t.line(index), d.hi}
		prefetchToWrite(first.line)
		lockExclusively(writers, other)
		l := newHalfLines()
		newBits := l.writeAndCount(first)
		l.emitEpilogue()
		ANDQ(isCounted, newBits)
		unlockAndReturnCount(writers, newBits)
	})
	emitLabel(other)
	tailCall("add" + kind.name + "Asm")
}

func addKey(kind keyKind) {
	TEXT("add"+kind.name+"Asm", NOSPLIT, kind.signature("(count int64)"))
	view, decline := Mem{Base: parameter("v")}, newLabel("decline")
	d := kind.hashAndJoin(view, decline, func(digest, instructionSet) {})
	addOne(tableAt(copyOf(view.Offset(groupTables))), d, decline, false)
	emitLabel(decline)
	tailCall("add" + kind.name + "Go")
}

func addDigest() {
	TEXT("addAsm", NOSPLIT, "func(t *byte, lo, hi uint64) (changed bool, count int64)")
	decline := newLabel("decline")
	addOne(tableAt(parameter("t")), digestParameters(), decline, true)
	declineAt(decline)
}

func setDigest() {
	TEXT("setAsm", NOSPLIT, "func(t *byte, lo, hi uint64)")
	t, d, h := tableAt(parameter("t")), digestParameters(), newHalfLines()
	t.all(d, func(s location) { h.write(s) })
	h.emitEpilogue()
	RET()
}

const batchParameters = "t *byte, digests " + digestSlice + ", changed *bool"

// addAll fills the parameter changed and returns the number of new bits that count.
func addAll(t table, l setter) reg.Register {
	total, changed := zero(), Mem{Base: parameter("changed")}
	eachDigest(t, t.probes(), func(t table, d digest) {
		newBits := zero()
		t.all(d, func(s location) { l.set(s, newBits) })
		TESTQ(newBits, newBits)
		SETNE(changed)
		INCQ(changed.Base)
		t.dropUncounted(d, newBits)
		ADDQ(newBits, total)
	})
	l.emitEpilogue()
	return total
}

func addBatchExclusive(set instructionSet) {
	TEXT("addBatchExclusive"+string(set), NOSPLIT, "func("+batchParameters+") (count int64)")
	t, contended := tableAt(parameter("t")), newLabel("contended")
	t.withExclusiveLock(contended, func() reg.Register { return addAll(t, linesIn(set)) })
	declineAt(contended)
}

func addBatchAtomically() {
	TEXT("addBatchAtomicallyAsm", NOSPLIT, "func("+batchParameters+") (counted int)")
	Store(addAll(tableAt(parameter("t")), atomicLines{}), Return("counted"))
	RET()
}

func combineExclusive(name string, op func(a, b, result Op)) {
	TEXT(name, NOSPLIT, "func(t *byte, dst, src *byte, lines int) (count int64)")
	contended := newLabel("contended")
	tableAt(parameter("t")).withExclusiveLock(contended, func() reg.Register {
		dst, src := Mem{Base: parameter("dst")}, Mem{Base: parameter("src")}
		repeat(parameter("lines"), func() {
			for offset := 0; offset < 64; offset += 32 {
				words := YMM()
				VMOVDQU(src.Offset(offset), words)
				op(dst.Offset(offset), words, words)
				VMOVDQU(words, dst.Offset(offset))
			}
			ADDQ(U8(64), dst.Base)
			ADDQ(U8(64), src.Base)
		})
		VZEROUPPER()
		return zero()
	})
	declineAt(contended)
}
