package main

import (
	"math/bits"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

func hashIntegers(set instructionSet) {
	TEXT("hashIntegers"+string(set), NOSPLIT, "func(k uint8, first *byte, seed uint64, out "+digestSlice+")")
	l, next, out := lanes{set, 2}, parameter("first"), Load(Param("out").Base(), GP64())
	seed, steps := l.broadcast(argument("seed")), Load(Param("out").Len(), GP64())
	SHRQ(U8(bits.TrailingZeros(uint(l.keys()))), steps)
	repeat(steps, func() {
		keys := l.each(func(int, reg.VecVirtual) {})
		load := func(size int, widen func(...Op)) func() {
			return func() {
				for i, r := range keys {
					widen(Mem{Base: next, Disp: i * size * l.width()}, r)
				}
				ADDQ(U32(size*l.keys()), next)
			}
		}
		CMPB(argument("k"), U8(int32Key))
		either(JB, load(8, func(ops ...Op) { l.move(ops[0], ops[1]) }), func() { either(JEQ, load(4, VPMOVSXDQ), load(4, VPMOVZXDQ)) })
		l.shuffle(keys)
		lo, hi := integerDigest(l, keys, seed)
		l.storePairs(lo, hi, out)
	})
	VZEROUPPER()
	RET()
}
