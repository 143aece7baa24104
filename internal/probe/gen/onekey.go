package main

import (
	"slices"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// keyKind is the type of a kernel's parameter key.
type keyKind struct {
	name, goType string
	// hash hashes the key as the View says, or jumps to decline. After each way to do so
	// it emits then, which must not fall through, with the instructions that it may use.
	hash func(view Mem, decline LabelRef, then func(digest, instructionSet))
}

var bytesKind, integerKind = keyKind{"Bytes", "string", hashBytesKey}, keyKind{"Integer", "uint64", hashIntegerKey}

func (k keyKind) signature(results string) string {
	return "func(v *byte, key " + k.goType + ") " + results
}

func hashIntegerKey(view Mem, decline LabelRef, then func(digest, instructionSet)) {
	CMPB(view.Offset(viewUsesAssembly), U8(0))
	JEQ(decline)
	lo, hi := integerDigest(scalar{}, value{parameter("key")}, value{view.Offset(groupSeed)})
	then(digest{lo[0], hi[0]}, avx512)
}

func hashBytesKey(view Mem, decline LabelRef, then func(digest, instructionSet)) {
	p, n := GP64(), GP64()
	Load(Param("key").Base(), p)
	Load(Param("key").Len(), n)
	notNarrow, wide, fixed, variable := newLabel("notNarrow"), newLabel("wide"), newLabel("fixedLength"), newLabel("variableLength")
	input, thenInAVX2 := xxh3Input{p, n, view.Offset(viewSeeded)}, func(d digest) { then(d, avx2) }
	CMPB(view.Offset(viewXXH3DigestBytes), U8(8))
	JNE(notNarrow)
	hashXXH3Key(xxh3Narrow{}, input, decline, thenInAVX2)

	emitLabel(notNarrow)
	JA(wide)
	CMPQ(n, view.Offset(viewFixedLength))
	JNE(variable)
	emitLabel(fixed)
	then(hashText(view.Offset(viewSeeded), p, n, partsByBranches), avx512)

	emitLabel(variable)
	CMPQ(n, view.Offset(viewVariableLengthLimit))
	JAE(decline)
	testPageEnd(p, n)
	JZ(fixed)
	then(hashText(view.Offset(viewSeeded), p, n, partsWithoutBranches), avx512)

	emitLabel(wide)
	hashXXH3Key(xxh3Wide{}, input, decline, thenInAVX2)
}

// hashText is MetroHash64 of the n bytes at p. It clobbers both.
func hashText(start Op, p, n reg.GPVirtual, parts func(p, n reg.GPVirtual, state []value)) digest {
	state := []value{{copyOf(start)}}
	CMPQ(n, U8(blockSize))
	unless(JB, func() { blocks(metro64{}, p, n, state, func(int) Op { return state[0][0] }) })
	parts(p, n, state)
	lo, hi := metro64{}.finish(scalar{}, state)
	return digest{lo[0], hi[0]}
}

// blocks consumes all whole blocks; there is at least one.
func blocks(m metro, p, n reg.Register, state []value, startWord func(int) Op) {
	var v [4]value
	for i := range v {
		v[i] = value{copyOf(startWord(i))}
	}
	loop := newLabel("block")
	emitLabel(loop)
	for i := range v {
		absorbBlockWord(m, scalar{}, always, v, i, value{Mem{Base: p, Disp: 8 * i}})
	}
	ADDQ(U8(blockSize), p)
	SUBQ(U8(blockSize), n)
	CMPQ(n, U8(blockSize))
	JAE(loop)
	m.mixBlockState(scalar{}, v)
	m.leaveBlocks(scalar{}, always, v, state)
}

func loadPart(size uint64, from Mem) value {
	word := GP64()
	[]func(src, dst Op){MOVQ, MOVLQZX, MOVWQZX, MOVBQZX}[slices.Index(smallParts, size)](from, word)
	return value{word}
}

func sixteenAt(p Mem) [2]value { return [2]value{{p}, {p.Offset(8)}} }

// partsByBranches is the faster way if the processor can predict the length.
func partsByBranches(p, n reg.GPVirtual, state []value) {
	part := func(size uint64, absorb func()) {
		TESTB(U8(size), n.As8())
		unless(JZ, func() {
			if absorb(); size > 1 {
				ADDQ(Imm(size), p)
			}
		})
	}
	part(16, func() { metro64{}.sixteen(scalar{}, always, state, sixteenAt(Mem{Base: p})) })
	TESTB(U8(15), n.As8())
	unless(JZ, func() {
		for _, size := range smallParts {
			part(size, func() { metro64{}.small(scalar{}, always, state, size, loadPart(size, Mem{Base: p})) })
		}
	})
}

// overread is how far past a key loadSmallParts may read. It also reads
// the byte before an empty one. All that must lie in the page where the key ends.
const overread = 8

// testPageEnd sets the zero flag if it does not.
func testPageEnd(p, n reg.Register) {
	TESTL(U32(pageSize-overread), addressOf(Mem{Base: p, Index: n, Scale: 1, Disp: overread - 1}).As32())
}

// loadSmallParts returns other bytes for the parts that the key lacks. It clobbers n.
func loadSmallParts(p, n reg.Register) map[uint64]value {
	words := map[uint64]value{1: loadPart(1, Mem{Base: p, Index: n, Scale: 1, Disp: -1})}
	for size := uint64(2); size <= 8; size *= 2 {
		ANDQ(I8(-2*int8(size)), n)
		words[size] = loadPart(size, Mem{Base: p, Index: n, Scale: 1})
	}
	return words
}

// partsWithoutBranches takes every small part, whether the key has it or not.
// One that it lacks is multiplied by zeros, which leaves the state as it is.
func partsWithoutBranches(p, n reg.GPVirtual, state []value) {
	row := copyOf(n)
	ANDL(U8(15), row.As32())
	SHLL(U8(6), row.As32())
	a := &multipliersFrom{next: Mem{Base: addressOf(NewDataAddr(Symbol{Name: "·partMultipliers"}, 0)), Index: row, Scale: 1}}

	// This part is long enough that a misprediction costs less than always taking it.
	TESTB(U8(16), n.As8())
	unless(JZ, func() { metro64{}.sixteen(scalar{}, always, state, sixteenAt(Mem{Base: p})) })

	words := loadSmallParts(p, n)
	for _, size := range smallParts {
		metro64{}.small(a, always, state, size, words[size])
	}
}

// multipliersFrom is scalar, but each product takes the next word of a table in
// place of its constant, and clobbers its argument.
type multipliersFrom struct {
	scalar
	next Mem
}

func (m *multipliersFrom) multiply(x value, _ uint64) {
	IMULQ(m.next, x[0])
	m.next = m.next.Offset(8)
}

func (m *multipliersFrom) times(x value, k uint64) value {
	m.multiply(x, k)
	return x
}

func (m *multipliersFrom) narrowTimes(x value, k uint64) value { return m.times(x, k) }

// hashAndJoin is hash for code that follows once. shortcut is emitted after each way to hash, and may fall through.
func (k keyKind) hashAndJoin(view Mem, decline LabelRef, shortcut func(digest, instructionSet)) digest {
	lo, hi, hashed := GP64(), GP64(), newLabel("hashed")
	k.hash(view, decline, func(d digest, set instructionSet) {
		shortcut(d, set)
		MOVQ(d.lo, lo)
		MOVQ(d.hi, hi)
		JMP(hashed)
	})
	emitLabel(hashed)
	return digest{lo, hi}
}

func digestKey() {
	TEXT("digestBytes", NOSPLIT, bytesKind.signature("(lo, hi uint64)"))
	decline := newLabel("decline")
	hashBytesKey(Mem{Base: parameter("v")}, decline, func(d digest, _ instructionSet) {
		Store(d.lo.(reg.Register), Return("lo"))
		Store(d.hi.(reg.Register), Return("hi"))
		RET()
	})
	emitLabel(decline)
	tailCall("digestBytesGo")
}

// hashWideKey is MetroHash128 for keys of uneven length.
func hashWideKey() {
	TEXT("metro128Asm", NOSPLIT, "func(start *[4]uint64, key string) (lo, hi uint64, done bool)")
	m, start := metro128{}, Mem{Base: parameter("start")}
	p, n, done := Load(Param("key").Base(), GP64()), GP64(), GP8()
	Load(Param("key").Len(), n)
	testPageEnd(p, n)
	SETNE(done)
	Store(done, Return("done"))
	unless(JZ, func() {
		state := []value{{copyOf(start)}, {copyOf(start.Offset(8))}}
		CMPQ(n, U8(blockSize))
		unless(JB, func() { blocks(m, p, n, state, func(i int) Op { return start.Offset(8 * i) }) })
		TESTB(U8(16), n.As8())
		unless(JZ, func() { m.sixteen(scalar{}, always, state, sixteenAt(Mem{Base: p})) })
		words := loadSmallParts(p, copyOf(n))
		for _, size := range smallParts {
			m.small(scalar{}, func(h value, change func(value)) {
				changed := scalar{}.copy(h)
				change(changed)
				TESTB(U8(size), n.As8())
				CMOVQNE(changed[0], h[0])
			}, state, size, words[size])
		}
		lo, hi := m.finish(scalar{}, state)
		Store(lo[0].(reg.Register), Return("lo"))
		Store(hi[0].(reg.Register), Return("hi"))
	})
	RET()
}

// hashFixedLengthKeys is MetroHash64 for a batch whose lengths the processor can predict, a key at a time.
func hashFixedLengthKeys() {
	TEXT("metro64SequentialAsm", NOSPLIT, "func(k uint8, first *byte, stride uintptr, start uint64, out [][2]uint64) (done bool)")
	key, out, count, done := parameter("first"), Load(Param("out").Base(), GP64()), Load(Param("out").Len(), GP64()), GP8()
	end := newLabel("end")
	repeat(count, func() {
		p, n := copyOf(key), GP64()
		MOVBQZX(argument("k"), n) // an array's type is its length
		CMPQ(n, U8(bytesKey))
		unless(JA, func() {
			MOVQ(Mem{Base: key}, p)
			MOVQ(Mem{Base: key, Disp: 8}, n)
			CMPQ(n, U32(maxKernelKey))
			JA(end)
		})
		d := hashText(argument("start"), p, n, partsByBranches)
		MOVQ(d.lo, Mem{Base: out})
		MOVQ(d.hi, Mem{Base: out, Disp: 8})
		ADDQ(argument("stride"), key)
		ADDQ(U8(16), out)
	})
	emitLabel(end)
	SETEQ(done)
	Store(done, Return("done"))
	RET()
}
