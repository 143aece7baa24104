package main

import (
	"math/bits"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// The kernels that hash texts side by side. No branch depends on one key's length.
//
// A hash is one long chain of steps, and the processor cannot look far enough
// ahead to overlap two. So it is cut into passes, each over all keys of a call,
// which keep what they have found in columns of the frame.

// The columns. Each has a word for each key.
const (
	starts = iota
	lengths
	tails     // the address of what follows the last block
	nextBlock // the address of the block to load
	state0    // the state, or in the main loop its four words
	_
	small0 // the words that hold the parts of under 16 bytes
	small1
	columns
)

const columnSize = 8 * maxKeysPerCall

// texts is the keys of one step of a pass.
type texts struct {
	lanes
	frame reg.Register
	at    reg.Register // the first key's place in the first column
}

func (t texts) column(c int) value { return t.stored(t.word(c, 0)) }

func (t texts) word(c, lane int) Mem { return Mem{Base: t.at, Disp: c*columnSize + 8*lane} }

// spare is a block for each key, after the columns.
func (t texts) spare() Mem { return Mem{Base: t.frame, Disp: columns * columnSize} }

func (t texts) state(m metro) (state []value) {
	for i := range m.words() {
		state = append(state, t.copy(t.column(state0+i)))
	}
	return state
}

func (t texts) keep(state []value) {
	for i, word := range state {
		t.set(t.column(state0+i), word)
	}
}

// ifAny runs body unless s is empty.
func (t texts) ifAny(s selection, body func()) {
	t.testAny(s)
	unless(JZ, body)
}

func (t texts) withBlocks() selection { return t.atLeast(t.copy(t.column(lengths)), blockSize) }

func hashTexts(name string, set instructionSet, m metro) {
	TEXT(name+string(set), 0, "func(k uint8, first, ahead *byte, stride uintptr, start *[4]uint64, out "+digestSlice+") (done bool)")
	frame := alignedLocal(columns*columnSize + blockSize*(maxKeysPerCall+1)).Base
	end := addressOf(Mem{Base: frame, Index: Load(Param("out").Len(), GP64()), Scale: 8})
	pass := func(vectors int, body func(texts)) {
		t, loop := texts{lanes{set, vectors}, frame, copyOf(frame)}, newLabel("pass")
		emitLabel(loop)
		body(t)
		ADDQ(U32(8*t.keys()), t.at)
		CMPQ(t.at, end)
		JB(loop)
	}
	leave := func(done uint8) {
		result, _ := Return("done").Resolve()
		MOVB(U8(done), result.Addr)
		VZEROUPPER()
		RET()
	}
	start := Mem{Base: parameter("start")}
	startWord := func(t texts, i int) value { return t.broadcast(start.Offset(8 * i)) }

	next, ahead, stride, tooLong := parameter("first"), parameter("ahead"), parameter("stride"), newLabel("tooLong")
	pass(2, func(t texts) {
		CMPB(argument("k"), U8(bytesKey))
		either(JA, func() { t.findArrays(next, stride) }, func() { t.findTexts(next, ahead, stride) })
		t.testAny(t.atLeast(t.copy(t.column(lengths)), maxKernelKey+1))
		JNZ(tooLong)
		t.findTails()
		t.findBlocks(t.copy(t.column(starts)), t.withBlocks())
	})
	pass(pick(set, 1, 2), func(t texts) {
		t.ifAny(t.withBlocks(), func() { t.blocks(m, func(i int) value { return startWord(t, i) }) })
	})
	pass(2, func(t texts) {
		startState := func() (state []value) {
			for i := range m.words() {
				state = append(state, startWord(t, i))
			}
			return state
		}
		t.testAny(t.withBlocks())
		either(JZ, func() { t.keep(startState()) }, func() {
			var v [4]value
			for i := range v {
				v[i] = t.copy(t.column(state0 + i))
			}
			m.mixBlockState(t, v)
			state := startState()
			m.leaveBlocks(t, t.only(t.withBlocks()), v, state)
			t.keep(state)
		})
	})
	pass(2, func(t texts) { t.sixteen(m) })
	out := Load(Param("out").Base(), GP64())
	pass(2, func(t texts) {
		t.ifAny(t.atLeast(t.masked(t.copy(t.column(lengths)), 15), 1), func() { t.small(m) })
		lo, hi := m.finish(t, t.state(m))
		t.storePairs(lo, hi, out)
	})
	leave(1)
	emitLabel(tooLong)
	leave(0)
}

// findTexts reads the headers of strings or slices. Their bytes lie wherever
// their owner put them, so it also prefetches those of later keys.
func (t texts) findTexts(next, ahead, stride reg.Register) {
	headers := t.pairs(func(key int) Mem {
		if key > 0 {
			ADDQ(stride, next)
		}
		start := copyOf(Mem{Base: ahead})
		PREFETCHT0(Mem{Base: start})
		PREFETCHT0(Mem{Base: start, Index: copyOf(Mem{Base: ahead, Disp: 8}), Scale: 1})
		ADDQ(stride, ahead)
		return Mem{Base: next}
	})
	ADDQ(stride, next)
	t.set(t.column(starts), headers[0])
	t.set(t.column(lengths), headers[1])
}

func (t texts) findArrays(next, size reg.Register) {
	sizes := t.broadcast(argument("stride"))
	t.set(t.column(lengths), sizes)
	t.set(t.column(starts), t.each(func(i int, r reg.VecVirtual) {
		t.fill(next, r)
		VPMULUDQ(t.keyNumbers(), sizes[i], sizes[i])
		VPADDQ(sizes[i], r, r)
		LEAQ(Mem{Base: next, Index: size, Scale: uint8(t.width())}, next)
	}))
}

// findTails also copies each tail from which a load of a whole block would
// reach into the next page, since that may not be mapped.
func (t texts) findTails() {
	sizes := t.copy(t.column(lengths))
	t.set(t.column(tails), t.sum(t.masked(sizes, ^uint64(blockSize-1)), t.column(starts)))
	last := t.sum(sizes, t.column(starts))
	t.addConstant(last, -1)
	t.ifAny(t.atLeast(t.masked(last, pageSize-1), pageSize-blockSize), func() {
		one := texts{t.lanes, t.frame, copyOf(t.at)}
		repeat(copyOf(U32(t.keys())), func() {
			size, end := copyOf(one.word(lengths, 0)), copyOf(one.word(tails, 0))
			ANDQ(U8(blockSize-1), size)
			ADDQ(size, end)
			TESTQ(U32(pageSize-blockSize), addressOf(Mem{Base: end, Disp: blockSize - 1}))
			unless(JNZ, func() {
				copied := copyOf(one.at)
				SUBQ(t.frame, copied)
				LEAQ(t.spare().Idx(copied, blockSize/8), copied)
				TESTQ(size, size)
				unless(JZ, func() { // the block that ends with the key is in the page of its last byte
					block := YMM()
					VMOVDQU(Mem{Base: end, Disp: -blockSize}, block)
					VMOVDQU(block, Mem{Base: copied})
				})
				ADDQ(U8(blockSize), copied)
				SUBQ(size, copied)
				MOVQ(copied, one.word(tails, 0))
			})
			ADDQ(U8(8), one.at)
		})
	})
}

// load returns two words of each key, from the addresses in a column on.
func (t texts) load(column, offset int) [2]value {
	return t.pairs(func(key int) Mem { return Mem{Base: copyOf(t.word(column, t.laneOf(key))), Disp: offset} })
}

// findBlocks gives the keys that have no further block the frame to read.
func (t texts) findBlocks(next value, active selection) {
	t.set(t.column(nextBlock), t.choose(active, next, t.each(func(_ int, r reg.VecVirtual) { t.fill(t.frame, r) })))
}

// blocks runs the main loop for as long as any key needs it.
func (t texts) blocks(m metro, startWord func(int) value) {
	var v [4]value
	for i := range v {
		v[i] = startWord(i)
	}
	next, left, loop := t.copy(t.column(starts)), t.copy(t.column(lengths)), newLabel("block")
	emitLabel(loop)
	active := t.atLeast(left, blockSize)
	t.addConstant(next, blockSize)
	t.addConstant(left, -blockSize)
	for half := range 2 {
		words := t.load(nextBlock, 16*half)
		if half == 1 { // early, because a load must wait for this store
			t.findBlocks(next, t.atLeast(left, blockSize))
		}
		for i, word := range words {
			absorbBlockWord(m, t, t.only(active), v, 2*half+i, word)
		}
	}
	t.testAny(t.atLeast(left, blockSize))
	JNZ(loop)
	t.keep(v[:])
}

// sixteen takes the part of 16 bytes, and finds the small ones. It loads a whole
// block for each key; the selections discard what is not the key's.
func (t texts) sixteen(m metro) {
	has := func() selection { return t.having(t.copy(t.column(lengths)), 4) }
	words := t.load(tails, 0)
	t.set(t.column(small0), words[0])
	t.set(t.column(small1), words[1])
	t.ifAny(has(), func() {
		state := t.state(m)
		m.sixteen(t, func(h value, change func(value)) { t.only(has())(h, change) }, state, words)
		t.keep(state)
		t.ifAny(t.atLeast(t.masked(t.copy(t.column(lengths)), 15), 1), func() {
			for i, word := range t.load(tails, 16) {
				t.set(t.column(small0+i), t.choose(has(), word, t.copy(t.column(small0+i))))
			}
		})
	})
}

func (t texts) small(m metro) {
	state, word := t.state(m), t.copy(t.column(small0))
	for _, size := range smallParts {
		has, part := t.having(t.copy(t.column(lengths)), bits.TrailingZeros64(size)), word
		if size < 4 {
			part = t.masked(word, 1<<(8*size)-1)
		}
		m.small(t, t.only(has), state, size, part)
		switch size {
		case 8:
			word = t.choose(has, t.column(small1), word)
		case 4, 2:
			word = t.choose(has, t.shifted(word, 8*size), word)
		}
	}
	t.keep(state)
}
