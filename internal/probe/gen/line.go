package main

import (
	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/ir"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// lines tests and sets a key's bits in one line.
type lines interface {
	setter // for a writer that holds the writer lock
	// has sets the zero flag if the line has all the location's bits.
	has(location)
}

type setter interface {
	// set adds to newBits the bits that were clear.
	set(s location, newBits reg.Register)
	// emitEpilogue must come before a return.
	emitEpilogue()
}

// testAVX512 sets the zero flag if package probe has chosen AVX-512.
func testAVX512() { CMPB(NewDataAddr(Symbol{Name: "·kernels"}, 0), U8(kernelsAVX512)) }

func linesIn(set instructionSet) lines {
	if set == avx512 {
		VPBROADCASTQ(constant(1), wholeOnes)
		return wholeLines{}
	}
	return newHalfLines()
}

// wholeLines keeps to registers above 15, which need no VZEROUPPER.
type wholeLines struct{}

var wholeOnes, wholeMasks, wholeWords = reg.Z16, reg.Z17, reg.Z18

func (wholeLines) emitEpilogue() {}

// masks leaves the location's bits in wholeMasks.
func (wholeLines) masks(s location) {
	bytes, shift := s.bits, VPROLVQ // which ignores all but six bits of each byte
	if !s.table.oneLine {
		bytes, shift = s.pattern(), VPSLLVQ
	}
	if r, inRegister := bytes.(reg.Register); inRegister {
		VMOVQ(r, wholeMasks.AsX())
		bytes = wholeMasks.AsX()
	}
	VPMOVZXBQ(bytes, wholeMasks)
	shift(wholeMasks, wholeOnes, wholeMasks)
}

// findMissingWords returns a bit for each word that lacks its mask.
func (wholeLines) findMissingWords(s location, words Op) reg.OpmaskVirtual {
	k := K()
	if s.table.oneLine {
		VPTESTNMQ(words, wholeMasks, k)
	} else {
		held := reg.Z19
		VPANDQ(words, wholeMasks, held)
		VPCMPQ(U8(4), held, wholeMasks, k) // not equal
	}
	return k
}

func (w wholeLines) has(s location) {
	w.masks(s)
	k := w.findMissingWords(s, s.line)
	KORTESTB(k, k)
}

func (w wholeLines) set(s location, newBits reg.Register) {
	w.masks(s)
	VMOVDQU64(s.line, wholeWords)
	n := GP64()
	KMOVB(w.findMissingWords(s, wholeWords), n.As32())
	VPORQ(wholeMasks, wholeWords, wholeWords)
	VMOVDQU64(wholeWords, s.line)
	POPCNTL(n.As32(), n.As32())
	ADDQ(n, newBits)
}

// halfLines is for AVX2.
type halfLines struct{ ones reg.VecVirtual }

func newHalfLines() halfLines {
	h := halfLines{YMM()}
	VPBROADCASTQ(constant(1), h.ones)
	return h
}

func (halfLines) emitEpilogue() { VZEROUPPER() }

// expandBytes returns each byte of bytes as a word, in the halves of a line.
func expandBytes(bytes reg.Register) (halves [2]reg.VecVirtual) {
	packed := [2]reg.VecVirtual{XMM(), XMM()}
	VMOVQ(bytes, packed[0])
	VPSRLQ(U8(32), packed[0], packed[1])
	for i := range halves {
		halves[i] = YMM()
		VPMOVZXBQ(packed[i], halves[i])
	}
	return halves
}

// masks returns the location's bits in each half of its line.
func (h halfLines) masks(s location) [2]reg.VecVirtual {
	masks := expandBytes(s.pattern())
	for _, half := range masks {
		VPSLLVQ(half, h.ones, half)
	}
	return masks
}

func loadHalf(s location, index int) reg.VecVirtual {
	words := YMM()
	VMOVDQU(s.line.Offset(32*index), words)
	return words
}

func (h halfLines) has(s location) {
	if s.table.oneLine {
		testSignBits(s)
		return
	}
	missingBits := h.masks(s)
	for i, half := range missingBits {
		VPANDN(half, loadHalf(s, i), half)
	}
	VPOR(missingBits[0], missingBits[1], missingBits[0])
	VPTEST(missingBits[0], missingBits[0])
}

// testSignBits is has for a location with a bit in each word. It shifts those bits into the signs, which needs no masks.
func testSignBits(s location) {
	shiftCounts, signs := GP64(), GP32()
	bits, isRegister := s.bits.(reg.Register)
	if !isRegister {
		bits = copyOf(s.bits)
	}
	ANDNQ(constant(bitIndexMask), bits, shiftCounts)
	halves := expandBytes(shiftCounts)
	for i, half := range halves {
		VPSLLVQ(half, loadHalf(s, i), half)
	}
	VPAND(halves[0], halves[1], halves[0])
	VMOVMSKPD(halves[0], signs)
	CMPL(signs, U8(0b1111))
}

// write sets the location's bits, and returns the line's words from before and after.
func (h halfLines) write(s location) (before, after [2]reg.VecVirtual) {
	after = h.masks(s)
	for i := range before {
		before[i] = YMM()
		VMOVDQU(s.line.Offset(32*i), before[i])
		VPOR(before[i], after[i], after[i])
		VMOVDQU(after[i], s.line.Offset(32*i))
	}
	return before, after
}

// writeAndCount is write that returns the number of bits that were clear.
func (h halfLines) writeAndCount(s location) reg.GPVirtual {
	before, isSame := h.write(s)
	for i := range before {
		VPCMPEQQ(before[i], isSame[i], isSame[i])
	}
	VPBLENDD(U8(0xaa), isSame[0], isSame[1], isSame[0])
	count := GP64()
	VMOVMSKPS(isSame[0], count.As32())
	XORB(U8(0xff), count.As8())
	POPCNTL(count.As32(), count.As32())
	return count
}

func (h halfLines) set(s location, newBits reg.Register) { ADDQ(h.writeAndCount(s), newBits) }

// atomicLines sets bits beside other writers, two words to a locked instruction.
// It has as few instructions as can be that wait for the line: they fill the
// processor's queues, and keep it from starting on the next key.
type atomicLines struct {
	// isCountBoolean says that newBits only has to tell none from some.
	isCountBoolean bool
}

func (atomicLines) emitEpilogue() {}

func (a atomicLines) set(s location, newBits reg.Register) {
	masks, done := s.wordMasks(), newLabel("set")
	load := func(pair int) (low, high Op) {
		MOVQ(s.line.Offset(16*pair), reg.RAX)
		MOVQ(s.line.Offset(16*pair+8), reg.RDX)
		return masks(2 * pair), masks(2*pair + 1)
	}
	// A key that is present writes nothing. After the first pair that lacks a
	// bit, skipping others would cost more in mispredictions than it saves.
	var from [4]LabelRef
	for pair := range from {
		from[pair] = newLabel("pair")
		low, high := load(pair)
		ANDNQ(low, reg.RAX, reg.RAX)
		ANDNQ(high, reg.RDX, reg.RDX)
		ORQ(reg.RAX, reg.RDX)
		JNZ(from[pair])
	}
	JMP(done)
	for pair := range from {
		emitLabel(from[pair])
		low, high := load(pair)
		retry, words := newLabel("retry"), s.line.Offset(16*pair)
		emitLabel(retry)
		MOVQ(low, reg.RBX)
		MOVQ(high, reg.RCX)
		ORQ(reg.RAX, reg.RBX)
		ORQ(reg.RDX, reg.RCX)
		lock()
		Instruction(&ir.Instruction{
			Opcode: "CMPXCHG16B", Operands: []Op{words},
			Inputs: []Op{words, reg.RAX, reg.RBX, reg.RCX, reg.RDX}, Outputs: []Op{reg.RAX, reg.RDX},
		})
		JNE(retry)
		if !a.isCountBoolean {
			CMPQ(reg.RAX, reg.RBX) // carries if the word has gained its bit
			ADCQ(U8(0), newBits)
			CMPQ(reg.RDX, reg.RCX)
			ADCQ(U8(0), newBits)
		}
	}
	if a.isCountBoolean {
		INCQ(newBits)
	}
	emitLabel(done)
}

// wordMasks returns a function that gives the location's bit in one word of its line.
func (s location) wordMasks() func(word int) Op {
	shifted := func(one Op, pattern Op, word int) Op {
		mask := scalar{}.rotated(value{pattern}, 8*uint64(word))[0]
		SHLXQ(mask, one, mask)
		return mask
	}
	if s.table.oneLine {
		return func(word int) Op { return shifted(constant(1), s.bits, word) }
	}
	// Some words may have no bit, and registers are short.
	pattern, masks := s.pattern(), AllocLocal(64)
	used := copyOf(pattern)
	NOTQ(used)
	for word := range 8 {
		one := scalar{}.rotated(value{used}, 8*uint64(word)+6)[0]
		ANDQ(U8(1), one)
		MOVQ(shifted(one, pattern, word), masks.Offset(8*word))
	}
	return func(word int) Op { return masks.Offset(8 * word) }
}

// atomicWords is atomicLines for a line that is not in cache. Its eight ORs take longer than
// four exchanges, but leave the processor room to start on the next key meanwhile.
type atomicWords struct{ halfLines }

func (a atomicWords) set(s location, newBits reg.Register) {
	a.has(s)
	unless(JZ, func() {
		masks := s.wordMasks()
		for word := range 8 {
			mask := masks(word)
			lock()
			ORQ(mask, s.line.Offset(8*word))
		}
		INCQ(newBits)
	})
}
