package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/ir"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const pageSize = 4096

var labels int

func newLabel(name string) LabelRef {
	labels++
	return LabelRef(fmt.Sprint(name, labels))
}

func emitLabel(label LabelRef) { Label(string(label)) }

// unless runs body if the conditional jump is not taken.
func unless(jump func(Op), body func()) {
	skip := newLabel("skip")
	jump(skip)
	body()
	emitLabel(skip)
}

// either runs taken if the conditional jump is, and otherwise notTaken.
func either(jump func(Op), taken, notTaken func()) {
	join := newLabel("join")
	unless(jump, func() {
		notTaken()
		JMP(join)
	})
	taken()
	emitLabel(join)
}

func copyOf(src Op) reg.GPVirtual {
	r := GP64()
	MOVQ(src, r)
	return r
}

func zero() reg.GPVirtual {
	r := GP64()
	XORL(r.As32(), r.As32())
	return r
}

func addressOf(m Mem) reg.GPVirtual {
	r := GP64()
	LEAQ(m, r)
	return r
}

func parameter(name string) reg.GPVirtual {
	r := GP64()
	Load(Param(name), r)
	return r
}

// argument is a parameter, left where it is.
func argument(name string) Mem {
	basic, err := Param(name).Resolve()
	if err != nil {
		panic(err)
	}
	return basic.Addr
}

// returnValue is the address of a result.
func returnValue(name string) Mem {
	basic, err := Return(name).Resolve()
	if err != nil {
		panic(err)
	}
	return basic.Addr
}

// repeat runs body while it counts n down to zero.
func repeat(n reg.Register, body func()) {
	TESTQ(n, n)
	unless(JZ, func() {
		loop := newLabel("loop")
		emitLabel(loop)
		body()
		DECQ(n)
		JNZ(loop)
	})
}

// alignedLocal returns memory in the frame that starts a cache line. A load
// waits long for a store that has crossed one.
func alignedLocal(size int) Mem {
	start := addressOf(AllocLocal(size + 64).Offset(63))
	ANDQ(I8(-64), start)
	return Mem{Base: start}
}

func lock() { Instruction(&ir.Instruction{Opcode: "LOCK"}) }

// prefetchToWrite is PREFETCHW, which Go's assembler lacks.
func prefetchToWrite(line Op) {
	LEAQ(line, reg.RAX)
	for i, b := range []uint8{0x0f, 0x0d, 0x08} {
		code := &ir.Instruction{Opcode: "BYTE", Operands: []Op{U8(b)}}
		if i == 0 {
			code.Inputs = []Op{reg.RAX}
		}
		Instruction(code)
	}
}

// tailCall jumps to a Go function that has the same signature.
func tailCall(function string) {
	Instruction(&ir.Instruction{Opcode: "RET", Operands: []Op{NewDataAddr(Symbol{Name: "·" + function}, 0)}, IsTerminal: true})
}

var constants = map[string]Mem{}

// constant places words in read-only memory, once.
func constant(words ...uint64) Mem {
	key := fmt.Sprint(words)
	if _, placed := constants[key]; !placed {
		constants[key] = GLOBL(fmt.Sprint("constant", len(constants)), RODATA|NOPTR)
		for i, w := range words {
			DATA(8*i, U64(w))
		}
	}
	return constants[key]
}
