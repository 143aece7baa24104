package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

type digest struct{ lo, hi Op }

func digestParameters() digest { return digest{parameter("lo"), parameter("hi")} }

type table struct {
	base reg.Register
	// oneLine says that the code runs only for a table in which a key has one
	// line, and a bit in each word of it.
	oneLine bool
	// lines and lineCount may be in registers.
	lines, lineCount Op
}

func tableAt(base reg.Register) table {
	return table{base: base, lines: Mem{Base: base, Disp: tableLines}, lineCount: Mem{Base: base, Disp: tableLineCount}}
}

// location is a line's address and the hash bits that make its pattern.
type location struct {
	table table
	line  Mem
	bits  Op
}

func (t table) field(offset int) Mem { return Mem{Base: t.base, Disp: offset} }

func (t table) load(offset int, move func(src, dst Op)) reg.GPVirtual {
	r := GP64()
	move(t.field(offset), r)
	return r
}

func (t table) probes() reg.Register { return t.load(tableProbes, MOVBQZX) }

// scale returns the high word of x·n.
func scale(x, n Op) reg.Register {
	hi := GP64()
	MOVQ(x, reg.RDX)
	MULXQ(n, hi, hi)
	return hi
}

func (t table) line(index reg.Register) Mem {
	SHLQ(U8(6), index)
	if first, inRegister := t.lines.(reg.Register); inRegister {
		return Mem{Base: first, Index: index, Scale: 1}
	}
	ADDQ(t.lines, index)
	return Mem{Base: index}
}

func (t table) first(d digest) location { return location{t, t.line(scale(d.lo, t.lineCount)), d.hi} }

// others runs body on probes 1 to probes-1, or with nil to the table's last.
func (t table) others(d digest, probes Op, body func(location)) {
	if t.oneLine {
		return
	}
	var left reg.Register
	if probes == nil {
		left = t.probes()
	} else {
		left = copyOf(probes)
	}
	DECQ(left)
	unless(JZ, func() {
		shardStart := scale(d.lo, t.load(tableShards, MOVLQZX))
		IMULQ(t.load(tableShardLines, MOVWQZX), shardStart)
		sum, loop := copyOf(d.lo), newLabel("probe")
		emitLabel(loop)
		ADDQ(d.hi, sum)
		x := mix(scalar{}, value{copyOf(sum)})
		index := scale(scalar{}.times(x, golden)[0], t.load(tableShardLines, MOVWQZX))
		ADDQ(shardStart, index)
		body(location{t, t.line(index), x[0]})
		DECQ(left)
		JNZ(loop)
	})
}

// all runs body on every probe.
func (t table) all(d digest, body func(location)) {
	body(t.first(d))
	t.others(d, nil, body)
}

const bitIndexMask = 0x3f3f3f3f3f3f3f3f

// pattern is probe.newPattern.
func (s location) pattern() reg.Register {
	p := copyOf(s.bits)
	ANDQ(constant(bitIndexMask), p)
	if s.table.oneLine {
		return p
	}
	CMPQ(s.table.field(tableUnusedWordPatterns), U8(0))
	unless(JEQ, func() {
		low, high := copyOf(s.bits), copyOf(s.bits)
		SHRQ(U8(6), low)
		ANDQ(U8(3), low)
		SHRQ(U8(12), high)
		ANDQ(U8(12), high)
		ORQ(high, low)
		ORQ(Mem{Base: s.table.load(tableUnusedWordPatterns, MOVQ), Index: low, Scale: 8}, p)
	})
	return p
}

// eachDigest runs body on the parameter digests. It emits a leaner loop for
// tables with one line, which is what rates from about 0.1% to 5% get.
func eachDigest(t table, probes Op, body func(table, digest)) {
	loop := func(oneLine bool) func() {
		return func() {
			t := t
			if t.oneLine = oneLine; oneLine {
				t.lines, t.lineCount = copyOf(t.lines), copyOf(t.lineCount)
			}
			at := Load(Param("digests").Base(), GP64())
			repeat(Load(Param("digests").Len(), GP64()), func() {
				body(t, digest{Mem{Base: at}, Mem{Base: at, Disp: 8}})
				ADDQ(U8(digestSize), at)
			})
		}
	}
	t.testOneLine(probes)
	either(JZ, loop(true), loop(false))
}

// testOneLine sets the zero flag if t, with so many probes, can have oneLine set.
func (t table) testOneLine(probes Op) {
	other := copyOf(probes)
	DECQ(other)
	ORQ(t.field(tableUnusedWordPatterns), other)
}

func prefetchDigests(name string, prefetch func(Op)) {
	TEXT(name, NOSPLIT, "func(t *byte, digests "+digestSlice+", probes int)")
	eachDigest(tableAt(parameter("t")), argument("probes"), func(t table, d digest) {
		prefetch(t.first(d).line)
		t.others(d, argument("probes"), func(s location) { prefetch(s.line) })
	})
	RET()
}
