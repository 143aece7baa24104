package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// value is one 64-bit number for each key that is being hashed. It has one
// register for a single key, and one or more for keys side by side.
type value []Op

// arithmetic lets each hash be written once, for a key alone and for many.
// Methods with a result leave their arguments as they are.
type arithmetic interface {
	copy(x value) value
	sum(x, y value) value
	rotated(x value, right uint64) value
	shifted(x value, right uint64) value
	times(x value, k uint64) value
	// narrowTimes is times for a k, and an x, of 32 bits.
	narrowTimes(x value, k uint64) value

	set(into, x value)
	rotate(x value, right uint64)
	add(into, x value)
	xor(into, x value)
	multiply(x value, k uint64)
}

// guard applies change to state, but only for the keys that a step concerns.
type guard func(state value, change func(state value))

func always(state value, change func(value)) { change(state) }

// scalar is the arithmetic of one key.
type scalar struct{}

func (scalar) copy(x value) value { return value{copyOf(x[0])} }

func (scalar) sum(x, y value) value {
	return value{addressOf(Mem{Base: x[0].(reg.Register), Index: y[0].(reg.Register), Scale: 1})}
}

func (scalar) rotated(x value, right uint64) value {
	r := GP64()
	RORXQ(Imm(right), x[0], r)
	return value{r}
}

func (scalar) shifted(x value, right uint64) value {
	r := copyOf(x[0])
	SHRQ(Imm(right), r)
	return value{r}
}

func (s scalar) times(x value, k uint64) value {
	if k < 1<<31 {
		r := GP64()
		IMUL3Q(U32(k), x[0], r)
		return value{r}
	}
	r := s.copy(x)
	s.multiply(r, k)
	return r
}

func (s scalar) narrowTimes(x value, k uint64) value { return s.times(x, k) }

func (scalar) set(into, x value)            { MOVQ(x[0], into[0]) }
func (scalar) rotate(x value, right uint64) { RORQ(Imm(right), x[0]) }
func (scalar) add(into, x value)            { ADDQ(x[0], into[0]) }
func (scalar) xor(into, x value)            { XORQ(x[0], into[0]) }

func (scalar) multiply(x value, k uint64) {
	if k < 1<<31 {
		IMUL3Q(U32(k), x[0], x[0])
	} else {
		IMULQ(constant(k), x[0])
	}
}
