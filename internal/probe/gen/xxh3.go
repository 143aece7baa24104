package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// Yann Collet's XXH3, for keys of minXXH3Length to maxXXH3Length bytes. Its
// portable twin is zeebo/xxh3, which also hashes the other lengths.

const (
	prime32x2 = 0x85ebca77
	prime64x1 = 0x9e3779b185ebca87
	prime64x2 = 0xc2b2ae3d27d4eb4f
	prime64x4 = 0x85ebca77c2b2ae63
	primeMix1 = 0x165667919e3779f9
	primeMix2 = 0x9fb21c651e98df25

	// roundBytes is what each round takes from a key of over 16 bytes, half from each end.
	roundBytes = 32
	maxRounds  = 4
)

// xxh3Input is one key and the filter's seededState.
type xxh3Input struct {
	pointer, length reg.GPVirtual
	state           Mem
}

func (in xxh3Input) fromStart(offset int) Mem { return Mem{Base: in.pointer, Disp: offset} }

func (in xxh3Input) fromEnd(offset int) Mem {
	return Mem{Base: in.pointer, Index: in.length, Scale: 1, Disp: -offset}
}

func (in xxh3Input) stateWord(index int) Mem { return in.state.Offset(8 * index) }

// xxh3 is one of the two digest widths. No method changes its input.
type xxh3 interface {
	name() string
	hash4To8(xxh3Input) digest
	hash9To16(xxh3Input) digest
	// A key of 17 to 128 bytes takes startRounds, one addRound for each index from the highest down, and finishRounds.
	startRounds(xxh3Input) (accumulators []reg.GPVirtual)
	addRound(in xxh3Input, accumulators []reg.GPVirtual, index int)
	finishRounds(in xxh3Input, accumulators []reg.GPVirtual) digest
	hash129To240(xxh3Input) digest
}

// addBlocks emits add for each whole block of blockBytes from the start of a key of over
// 128 bytes, with the index of its secret. The accumulators are mixed after 128 bytes.
func (in xxh3Input) addBlocks(accumulators []reg.GPVirtual, blockBytes int, add func(block Mem, secretIndex int)) {
	const firstPart = maxRounds * roundBytes
	for offset := 0; offset < firstPart; offset += blockBytes {
		add(in.fromStart(offset), offset/8)
	}
	for _, accumulator := range accumulators {
		avalanche(accumulator)
	}
	done := newLabel("blocksDone")
	for offset := firstPart; offset+blockBytes <= maxXXH3Length; offset += blockBytes {
		CMPQ(in.length, U32(offset+blockBytes))
		JB(done)
		add(in.fromStart(offset), stateMidSecret+(offset-firstPart)/8)
	}
	emitLabel(done)
}

func xorOf(a, b Op) reg.GPVirtual {
	r := copyOf(a)
	XORQ(b, r)
	return r
}

// multiplyWide returns the 128-bit product of RDX and y.
func multiplyWide(y Op) (low, high reg.GPVirtual) {
	low, high = GP64(), GP64()
	MULXQ(y, low, high)
	return low, high
}

// multiplyFold returns the two halves of the product of RDX and y, XORed.
func multiplyFold(y Op) reg.GPVirtual {
	low, high := multiplyWide(y)
	XORQ(high, low)
	return low
}

// mix16 folds the 16 bytes at data with two words of the state, from index on.
func (in xxh3Input) mix16(data Mem, index int) reg.GPVirtual {
	MOVQ(data, reg.RDX)
	XORQ(in.stateWord(index), reg.RDX)
	return multiplyFold(xorOf(data.Offset(8), in.stateWord(index+1)))
}

func xorShift(x reg.GPVirtual, right uint64) { XORQ(scalar{}.shifted(value{x}, right)[0], x) }

func avalanche(x reg.GPVirtual) {
	xorShift(x, 37)
	IMULQ(constant(primeMix1), x)
	xorShift(x, 32)
}

// joinHalves returns the 32-bit words at low and high as one word.
func joinHalves(low, high Mem) reg.GPVirtual {
	lowHalf, word := GP64(), GP64()
	MOVLQZX(low, lowHalf)
	MOVLQZX(high, word)
	SHLQ(U8(32), word)
	ORQ(lowHalf, word)
	return word
}

func timesConstant(x Op, k uint64) reg.GPVirtual {
	product := copyOf(constant(k))
	IMULQ(x, product)
	return product
}

type xxh3Narrow struct{}

func (xxh3Narrow) name() string { return "xxh3Narrow" }

func widen(h reg.GPVirtual) digest { return digest{h, timesConstant(h, golden)} }

func (xxh3Narrow) hash4To8(in xxh3Input) digest {
	h := joinHalves(in.fromEnd(4), in.fromStart(0))
	XORQ(in.stateWord(stateFlip4To8), h)
	first, second := scalar{}.rotated(value{h}, 64-49)[0], scalar{}.rotated(value{h}, 64-24)[0]
	XORQ(first, h)
	XORQ(second, h)
	IMULQ(constant(primeMix2), h)
	high := scalar{}.shifted(value{h}, 35)[0]
	ADDQ(in.length, high)
	XORQ(high, h)
	IMULQ(constant(primeMix2), h)
	xorShift(h, 28)
	return widen(h)
}

func (xxh3Narrow) hash9To16(in xxh3Input) digest {
	MOVQ(in.fromStart(0), reg.RDX)
	XORQ(in.stateWord(stateFlipFirst), reg.RDX)
	last, h := xorOf(in.fromEnd(8), in.stateWord(stateFlipLast)), copyOf(reg.RDX)
	BSWAPQ(h)
	ADDQ(in.length, h)
	ADDQ(last, h)
	ADDQ(multiplyFold(last), h)
	avalanche(h)
	return widen(h)
}

func (xxh3Narrow) startRounds(in xxh3Input) []reg.GPVirtual {
	return []reg.GPVirtual{timesConstant(in.length, prime64x1)}
}

func (xxh3Narrow) addRound(in xxh3Input, accumulators []reg.GPVirtual, index int) {
	ADDQ(in.mix16(in.fromStart(16*index), 4*index), accumulators[0])
	ADDQ(in.mix16(in.fromEnd(16*index+16), 4*index+2), accumulators[0])
}

func (xxh3Narrow) finishRounds(_ xxh3Input, accumulators []reg.GPVirtual) digest {
	avalanche(accumulators[0])
	return widen(accumulators[0])
}

func (x xxh3Narrow) hash129To240(in xxh3Input) digest {
	accumulators := x.startRounds(in)
	add := func(block Mem, secretIndex int) { ADDQ(in.mix16(block, secretIndex), accumulators[0]) }
	in.addBlocks(accumulators, 16, add)
	add(in.fromEnd(16), stateLastSecret)
	return x.finishRounds(in, accumulators)
}

type xxh3Wide struct{}

func (xxh3Wide) name() string { return "xxh3Wide" }

func (xxh3Wide) hash4To8(in xxh3Input) digest {
	keyed := joinHalves(in.fromStart(0), in.fromEnd(4))
	XORQ(in.stateWord(stateFlip4To8), keyed)
	MOVQ(constant(prime64x1), reg.RDX)
	LEAQ(Mem{Base: reg.RDX, Index: in.length, Scale: 4}, reg.RDX)
	low, high := multiplyWide(keyed)
	LEAQ(Mem{Base: high, Index: low, Scale: 2}, high)
	XORQ(scalar{}.shifted(value{high}, 3)[0], low)
	xorShift(low, 35)
	IMULQ(constant(primeMix2), low)
	xorShift(low, 28)
	avalanche(high)
	return digest{low, high}
}

func (xxh3Wide) hash9To16(in xxh3Input) digest {
	last := copyOf(in.fromEnd(8))
	MOVQ(in.fromStart(0), reg.RDX)
	XORQ(last, reg.RDX)
	XORQ(in.stateWord(stateFlipFirst), reg.RDX)
	low, high := multiplyWide(constant(prime64x1))
	lengthBits := addressOf(Mem{Base: in.length, Disp: -1})
	SHLQ(U8(54), lengthBits)
	ADDQ(lengthBits, low)
	XORQ(in.stateWord(stateFlipLast), last)
	ADDQ(last, high)
	lowHalf := copyOf(constant(0xffffffff)) // avo can drop a MOVL between registers
	ANDQ(last, lowHalf)
	IMULQ(constant(prime32x2-1), lowHalf)
	ADDQ(lowHalf, high)

	MOVQ(high, reg.RDX)
	BSWAPQ(reg.RDX)
	XORQ(low, reg.RDX)
	resultLow, resultHigh := multiplyWide(constant(prime64x2))
	IMULQ(constant(prime64x2), high)
	ADDQ(high, resultHigh)
	avalanche(resultLow)
	avalanche(resultHigh)
	return digest{resultLow, resultHigh}
}

func (xxh3Wide) startRounds(in xxh3Input) []reg.GPVirtual {
	return []reg.GPVirtual{timesConstant(in.length, prime64x1), zero()}
}

func (xxh3Wide) addRound(in xxh3Input, accumulators []reg.GPVirtual, index int) {
	in.mix32(accumulators, [2]Mem{in.fromStart(16 * index), in.fromEnd(16*index + 16)}, 4*index)
}

func (x xxh3Wide) hash129To240(in xxh3Input) digest {
	accumulators := x.startRounds(in)
	in.addBlocks(accumulators, 32, func(block Mem, secretIndex int) {
		in.mix32(accumulators, [2]Mem{block, block.Offset(16)}, secretIndex)
	})
	in.mix32(accumulators, [2]Mem{in.fromEnd(16), in.fromEnd(32)}, stateLastSecret)
	return x.finishRounds(in, accumulators)
}

func (in xxh3Input) mix32(accumulators []reg.GPVirtual, halves [2]Mem, secretIndex int) {
	for i, accumulator := range accumulators {
		ADDQ(in.mix16(halves[i], secretIndex+2*i), accumulator)
		otherSum := copyOf(halves[1-i])
		ADDQ(halves[1-i].Offset(8), otherSum)
		XORQ(otherSum, accumulator)
	}
}

func (xxh3Wide) finishRounds(in xxh3Input, accumulators []reg.GPVirtual) digest {
	high := copyOf(in.length)
	SUBQ(in.stateWord(stateSeed), high)
	IMULQ(constant(prime64x2), high)
	ADDQ(timesConstant(accumulators[0], prime64x1), high)
	ADDQ(timesConstant(accumulators[1], prime64x4), high)
	low := accumulators[0]
	ADDQ(accumulators[1], low)
	avalanche(low)
	avalanche(high)
	NEGQ(high)
	return digest{low, high}
}

// hashXXH3Key hashes one key by branches on its length, or jumps to decline. It
// emits then, which must not fall through, after each of four ranges of lengths.
func hashXXH3Key(x xxh3, in xxh3Input, decline LabelRef, then func(digest)) {
	long, short, shortest := newLabel("over128"), newLabel("upTo16"), newLabel("upTo8")
	CMPQ(in.length, U8(16))
	JBE(short)
	accumulators := x.startRounds(in)
	var addRoundsFrom func(index int)
	addRoundsFrom = func(index int) {
		CMPQ(in.length, U32(roundBytes*(index+1)))
		if index+1 == maxRounds {
			JA(long)
		} else {
			unless(JBE, func() { addRoundsFrom(index + 1) })
		}
		x.addRound(in, accumulators, index)
	}
	addRoundsFrom(0)
	then(x.finishRounds(in, accumulators))

	emitLabel(short)
	CMPQ(in.length, U8(8))
	JBE(shortest)
	then(x.hash9To16(in))

	emitLabel(shortest)
	CMPQ(in.length, U8(minXXH3Length))
	JB(decline)
	then(x.hash4To8(in))

	emitLabel(long)
	CMPQ(in.length, U32(maxXXH3Length))
	JA(decline)
	then(x.hash129To240(in))
}

// lengthClass is the keys that take the same path through the hash: those up to maxLength that no earlier class has.
type lengthClass struct {
	maxLength int
	hash      func(xxh3Input) digest
}

func listLengthClasses(x xxh3) []lengthClass {
	classes := []lengthClass{{8, x.hash4To8}, {16, x.hash9To16}}
	for rounds := 1; rounds <= maxRounds; rounds++ {
		classes = append(classes, lengthClass{rounds * roundBytes, func(in xxh3Input) digest {
			accumulators := x.startRounds(in)
			for index := rounds - 1; index >= 0; index-- {
				x.addRound(in, accumulators, index)
			}
			return x.finishRounds(in, accumulators)
		}})
	}
	return append(classes, lengthClass{maxXXH3Length, x.hash129To240})
}

// hashXXH3Batch hashes up to maxKeysPerCall keys, one length class after another, so
// that no branch depends on a single key's length. It prefetches each key's first line.
func hashXXH3Batch(x xxh3) {
	TEXT(x.name()+"BatchAsm", 0, fmt.Sprintf("func(k uint8, first *byte, stride uintptr, state *byte, out %s, lines *byte, lineCount int) (skipped uint64)", digestSlice))
	lengths := alignedLocal(maxKeysPerCall + 8*maxKeysPerCall)
	pointers := lengths.Offset(maxKeysPerCall)
	gatherKeys(lengths, pointers)

	// selectUpTo returns a bit for each key of at most maxLength bytes.
	selectUpTo := func(maxLength int) reg.GPVirtual {
		limit := YMM()
		VPBROADCASTQ(constant(0x0101010101010101*uint64(maxLength)), limit)
		halves := [2]reg.GPVirtual{GP64(), GP64()}
		for i, half := range halves {
			larger := YMM()
			VPMAXUB(lengths.Offset(32*i), limit, larger)
			VPCMPEQB(larger, limit, larger)
			VPMOVMSKB(larger, half.As32())
		}
		SHLQ(U8(32), halves[1])
		ORQ(halves[1], halves[0])
		BZHIQ(Load(Param("out").Len(), GP64()), halves[0], halves[0])
		return halves[0]
	}
	skipped, done := returnValue("skipped"), AllocLocal(8)
	MOVQ(selectUpTo(minXXH3Length-1), done)
	MOVQ(xorOf(done, selectUpTo(maxXXH3Length)), skipped)

	state, out := Mem{Base: parameter("state")}, Load(Param("out").Base(), GP64())
	for _, class := range listLengthClasses(x) {
		covered := selectUpTo(class.maxLength)
		remaining := xorOf(done, covered)
		MOVQ(covered, done)
		loop := func(prefetches bool) func() {
			return func() {
				next := newLabel("key")
				emitLabel(next)
				index, in := GP64(), xxh3Input{GP64(), GP64(), state}
				TZCNTQ(remaining, index)
				MOVQ(pointers.Idx(index, 8), in.pointer)
				MOVBQZX(lengths.Idx(index, 1), in.length)
				d := class.hash(in)
				ADDQ(index, index)
				MOVQ(d.lo, Mem{Base: out, Index: index, Scale: 8})
				MOVQ(d.hi, Mem{Base: out, Index: index, Scale: 8, Disp: 8})
				if prefetches {
					PREFETCHT0(table{lines: argument("lines"), lineCount: argument("lineCount")}.first(d).line)
				}
				BLSRQ(remaining, remaining)
				JNZ(next)
			}
		}
		unless(JZ, func() {
			CMPQ(argument("lineCount"), U8(0))
			either(JEQ, loop(false), loop(true))
		})
	}
	// So far skipped has the keys that were hashed.
	all := copyOf(skipped)
	NOTQ(all)
	BZHIQ(Load(Param("out").Len(), GP64()), all, all)
	MOVQ(all, skipped)
	VZEROUPPER()
	RET()
}

// gatherKeys stores each key's address, and its length as one byte that saturates.
func gatherKeys(lengths, pointers Mem) {
	key, index, count, stride := parameter("first"), zero(), Load(Param("out").Len(), GP64()), parameter("stride")
	loop := func(load func() (pointer, length reg.GPVirtual)) {
		next := newLabel("gather")
		emitLabel(next)
		pointer, length := load()
		MOVQ(pointer, pointers.Idx(index, 8))
		MOVB(length.As8(), lengths.Idx(index, 1))
		ADDQ(stride, key)
		INCQ(index)
		CMPQ(index, count)
		JB(next)
	}
	CMPB(argument("k"), U8(bytesKey))
	either(JA, func() {
		loop(func() (_, _ reg.GPVirtual) { return key, stride }) // an array
	}, func() {
		saturated := copyOf(U32(0xff))
		loop(func() (pointer, length reg.GPVirtual) {
			pointer, length = copyOf(Mem{Base: key}), copyOf(Mem{Base: key, Disp: 8})
			PREFETCHT0(Mem{Base: pointer})
			PREFETCHT0(Mem{Base: key, Disp: 24 * maxKeysPerCall}) // a header for the next call
			CMPQ(length, saturated)
			CMOVQHI(saturated, length)
			return pointer, length
		})
	})
}
