package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// lookUpKey emits a whole lookup, which the typed API calls with nothing in
// between. Out of cache, the fewer instructions a lookup has, the more misses overlap.
func lookUpKey(kind keyKind) {
	TEXT("Test"+kind.name, NOSPLIT, kind.signature("(found bool)"))
	decline, view := newLabel("decline"), Mem{Base: parameter("v")}
	answer := func(l lines) {
		SETEQ(returnValue("found"))
		l.emitEpilogue()
		RET()
	}
	inOneLine := func(set instructionSet, d digest) {
		first := copyOf(view.Offset(pick(set, viewLinesAVX2, viewLinesAVX512)))
		TESTQ(first, first)
		unless(JZ, func() {
			var l lines = halfLines{} // which needs no constant for one line
			if set == avx512 {
				l = linesIn(set)
			}
			l.has(table{oneLine: true, lines: first, lineCount: view.Offset(viewLineCount)}.first(d))
			answer(l)
		})
	}
	d := kind.hashAndJoin(view, decline, func(d digest, set instructionSet) { inOneLine(set, d) })
	inOneLine(avx2, d)
	searchAnyGroup(view, d, answer)
	emitLabel(decline)
	tailCall("test" + kind.name + "Go")
}

func lookUpDigest() {
	TEXT("testAsm", NOSPLIT, "func(group *byte, lo, hi uint64) (found bool)")
	searchAnyGroup(Mem{Base: parameter("group")}, digestParameters(), func(l lines) {
		found := GP8()
		SETEQ(found)
		Store(found, Return("found"))
		l.emitEpilogue()
		RET()
	})
}

func searchAnyGroup(group Mem, d digest, answer func(lines)) {
	testAVX512()
	unless(JNE, func() { searchGroup(group, d, linesIn(avx512), answer) })
	searchGroup(group, d, linesIn(avx2), answer)
}

// searchGroup emits answer, with the zero flag set if any table has d. Whether
// a key is present cannot be predicted, so no branch depends on a table of one probe.
func searchGroup(group Mem, d digest, l lines, answer func(lines)) {
	t, found := tableAt(copyOf(group.Offset(groupTables))), zero()
	repeat(copyOf(group.Offset(groupTableCount)), func() {
		has := zero()
		l.has(t.first(d))
		SETEQ(has.As8())
		CMPB(t.field(tableProbes), U8(1))
		unless(JEQ, func() {
			// A misprediction costs more than the second line of a small table.
			shouldProbe := copyOf(has)
			CMPB(t.field(tableProbes), U8(2))
			unless(JNE, func() {
				CMPQ(t.lineCount, U32(cachedLines+1))
				ADCQ(U8(0), shouldProbe)
			})
			TESTQ(shouldProbe, shouldProbe)
			unless(JZ, func() { t.others(d, nil, func(s location) { and(l, s, has) }) })
		})
		ORQ(has, found)
		ADDQ(U8(tableSize), t.base)
	})
	CMPQ(found, U8(1))
	answer(l)
}

// and clears found unless the line has all the location's bits.
func and(l lines, s location, found reg.GPVirtual) {
	has := zero()
	l.has(s)
	SETEQ(has.As8())
	ANDQ(has, found)
}

func testBatch(set instructionSet) {
	TEXT("testBatch"+string(set), NOSPLIT, "func(t *byte, digests "+digestSlice+", found *bool, probes int)")
	l, out := linesIn(set), Mem{Base: parameter("found")}
	eachDigest(tableAt(parameter("t")), argument("probes"), func(t table, d digest) {
		if t.oneLine {
			l.has(t.first(d))
			SETEQ(out)
		} else {
			found := copyOf(U32(1))
			and(l, t.first(d), found)
			t.others(d, argument("probes"), func(s location) { and(l, s, found) })
			MOVB(found.As8(), out)
		}
		INCQ(out.Base)
	})
	l.emitEpilogue()
	RET()
}
