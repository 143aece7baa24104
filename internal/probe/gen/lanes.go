package main

import (
	"slices"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

type instructionSet string

const (
	avx2   instructionSet = "AVX2"
	avx512 instructionSet = "AVX512"
)

// lanes is the arithmetic of keys side by side, one in each 64 bits of a vector.
// Each step of a hash waits for the last, so several vectors take turns.
//
// The first half of a vector's keys is in its even lanes, and the second half
// in the odd ones: that is the order in which unpacking leaves them.
type lanes struct {
	instructionSet
	vectors int
}

// width is the number of keys in one vector.
func (l lanes) width() int {
	if l.instructionSet == avx512 {
		return 8
	}
	return 4
}

func (l lanes) keys() int { return l.vectors * l.width() }

// laneOf returns the place of key i in a stored value.
func (l lanes) laneOf(i int) int {
	w := l.width()
	return i/w*w + i%(w/2)*2 + i%w/(w/2)
}

func (l lanes) vector() reg.VecVirtual {
	if l.instructionSet == avx512 {
		return ZMM()
	}
	return YMM()
}

// each returns a new value, which fill defines one vector at a time.
func (l lanes) each(fill func(i int, result reg.VecVirtual)) value {
	v := make(value, l.vectors)
	for i := range v {
		r := l.vector()
		fill(i, r)
		v[i] = r
	}
	return v
}

// pick returns the form of an instruction that the set has.
func pick[F any](set instructionSet, forAVX2, forAVX512 F) F {
	if set == avx512 {
		return forAVX512
	}
	return forAVX2
}

func (l lanes) move(src, dst Op) {
	if l.instructionSet == avx512 {
		VMOVDQU64(src, dst)
	} else {
		VMOVDQU(src, dst)
	}
}

// uniform returns k in every lane, in memory.
func (l lanes) uniform(k uint64) Mem { return constant(slices.Repeat([]uint64{k}, l.width())...) }

func (l lanes) broadcast(word Mem) value {
	return l.each(func(_ int, r reg.VecVirtual) { VPBROADCASTQ(word, r) })
}

// stored returns a value that lives in memory.
func (l lanes) stored(first Mem) (stored value) {
	for i := range l.vectors {
		stored = append(stored, first.Offset(8*l.width()*i))
	}
	return stored
}

// fill puts a word in every lane of r.
func (l lanes) fill(word reg.Register, r Op) {
	low := XMM()
	VMOVQ(word, low)
	VPBROADCASTQ(low, r)
}

func (l lanes) copy(x value) value {
	return l.each(func(i int, r reg.VecVirtual) { l.move(x[i], r) })
}

func (l lanes) set(into, x value) {
	for i := range into {
		l.move(x[i], into[i])
	}
}

func (l lanes) sum(x, y value) value {
	return l.each(func(i int, r reg.VecVirtual) { VPADDQ(y[i], x[i], r) })
}

func (l lanes) add(into, x value) {
	for i := range into {
		VPADDQ(x[i], into[i], into[i])
	}
}

func (l lanes) addConstant(into value, k int64) {
	l.add(into, slices.Repeat(value{l.uniform(uint64(k))}, l.vectors))
}

func (l lanes) xor(into, x value) {
	for i := range into {
		if l.instructionSet == avx512 {
			VPXORQ(x[i], into[i], into[i])
		} else {
			VPXOR(x[i], into[i], into[i])
		}
	}
}

func (l lanes) masked(x value, bits uint64) value {
	return l.each(func(i int, r reg.VecVirtual) {
		if l.instructionSet == avx512 {
			VPANDQ(l.uniform(bits), x[i], r)
		} else {
			VPAND(l.uniform(bits), x[i], r)
		}
	})
}

func (l lanes) shifted(x value, right uint64) value {
	return l.each(func(i int, r reg.VecVirtual) { VPSRLQ(Imm(right), x[i], r) })
}

func (l lanes) rotateInto(x Op, right uint64, result Op) {
	if l.instructionSet == avx512 {
		VPRORQ(Imm(right), x, result)
		return
	}
	low := l.vector()
	VPSRLQ(Imm(right), x, low)
	VPSLLQ(Imm(64-right), x, result)
	VPOR(low, result, result)
}

func (l lanes) rotated(x value, right uint64) value {
	return l.each(func(i int, r reg.VecVirtual) { l.rotateInto(x[i], right, r) })
}

func (l lanes) rotate(x value, right uint64) {
	for _, r := range x {
		l.rotateInto(r, right, r)
	}
}

func (l lanes) multiplyInto(x Op, k uint64, result Op) {
	if l.instructionSet == avx512 {
		VPMULLQ(l.uniform(k), x, result)
		return
	}
	// AVX2 multiplies only 32 bits by 32. Metro's constants have no more.
	high := l.vector()
	VPMULLD(l.uniform(k<<32), x, high)
	if k >= 1<<32 {
		cross := l.vector()
		VPMULUDQ(l.uniform(k>>32), x, cross)
		VPSLLQ(U8(32), cross, cross)
		VPADDQ(cross, high, high)
	}
	VPMULUDQ(l.uniform(k), x, result)
	VPADDQ(high, result, result)
}

func (l lanes) times(x value, k uint64) value {
	return l.each(func(i int, r reg.VecVirtual) { l.multiplyInto(x[i], k, r) })
}

// narrowTimes ignores the upper half of x.
func (l lanes) narrowTimes(x value, k uint64) value {
	return l.each(func(i int, r reg.VecVirtual) { VPMULUDQ(l.uniform(k), x[i], r) })
}

func (l lanes) multiply(x value, k uint64) {
	for _, r := range x {
		l.multiplyInto(r, k, r)
	}
}

// selection is some of the keys: a mask register, or with AVX2 the top bit of each lane.
type selection []Op

// having selects the keys whose x has a bit.
func (l lanes) having(x value, bit int) (s selection) {
	for _, r := range x {
		if l.instructionSet == avx512 {
			k := K()
			VPTESTMQ(l.uniform(1<<bit), r, k)
			s = append(s, k)
		} else {
			top := l.vector()
			VPSLLQ(U8(63-bit), r, top)
			s = append(s, top)
		}
	}
	return s
}

// atLeast selects the keys whose x, with its sign, is k or more.
func (l lanes) atLeast(x value, k uint64) (s selection) {
	for _, r := range x {
		mask := pick(l.instructionSet, func() Op { return l.vector() }, func() Op { return K() })()
		VPCMPGTQ(l.uniform(k-1), r, mask)
		s = append(s, mask)
	}
	return s
}

// testAny sets the zero flag if s is empty.
func (l lanes) testAny(s selection) {
	first, last := s[0], s[len(s)-1]
	switch {
	case l.instructionSet == avx512:
		KORTESTB(first, last)
	case len(s) == 1:
		VTESTPD(first, first)
	default:
		both := l.vector()
		VPOR(first, last, both)
		VTESTPD(both, both)
	}
}

// choose returns chosen for the keys in s, and other for the rest.
func (l lanes) choose(s selection, chosen, other value) value {
	return l.each(func(i int, r reg.VecVirtual) { l.blend(s[i], chosen[i], other[i], r) })
}

func (l lanes) blend(mask, chosen, other, result Op) {
	if l.instructionSet == avx512 {
		VPBLENDMQ(chosen, other, mask, result)
	} else {
		VBLENDVPD(mask, chosen, other, result)
	}
}

func (l lanes) only(s selection) guard {
	return func(state value, change func(value)) {
		before := l.copy(state)
		change(state)
		for i := range state {
			l.blend(s[i], state[i], before[i], state[i])
		}
	}
}

// pairs loads 16 bytes for each key, in the order of the keys, and returns their two words.
func (l lanes) pairs(address func(key int) Mem) (words [2]value) {
	half := l.width() / 2
	for v := range l.vectors {
		halves := [2]reg.VecVirtual{l.vector(), l.vector()}
		for i := range l.width() {
			from, into := address(v*l.width()+i), halves[i/half]
			switch {
			case i%half == 0 && l.instructionSet == avx512:
				VBROADCASTI32X4(from, into)
			case i%half == 0:
				VBROADCASTI128(from, into)
			case l.instructionSet == avx512:
				VINSERTI32X4(U8(i%half), from, into, into)
			default:
				VINSERTI128(U8(1), from, into, into)
			}
		}
		first, second := l.vector(), l.vector()
		VPUNPCKLQDQ(halves[1], halves[0], first)
		VPUNPCKHQDQ(halves[1], halves[0], second)
		words[0], words[1] = append(words[0], first), append(words[1], second)
	}
	return words
}

// storePairs is the inverse of pairs, for keys that follow one another. It advances to.
func (l lanes) storePairs(first, second value, to reg.Register) {
	for v := range l.vectors {
		for half, unpack := range []func(...Op){VPUNPCKLQDQ, VPUNPCKHQDQ} {
			r := l.vector()
			unpack(second[v], first[v], r)
			l.move(r, Mem{Base: to, Disp: (2*v + half) * 8 * l.width()})
		}
	}
	ADDQ(U32(16*l.keys()), to)
}

// keyNumbers returns the number of the key in each lane of one vector.
func (l lanes) keyNumbers() Mem {
	numbers := make([]uint64, l.width())
	for key := range numbers {
		numbers[l.laneOf(key)] = uint64(key)
	}
	return constant(numbers...)
}

// shuffle puts one word for each key in its lane.
func (l lanes) shuffle(inOrder value) {
	for _, r := range inOrder {
		if l.instructionSet == avx512 {
			numbers := l.vector()
			l.move(l.keyNumbers(), numbers)
			VPERMQ(r, numbers, r)
		} else {
			VPERMQ(U8(0b11_01_10_00), r, r)
		}
	}
}
