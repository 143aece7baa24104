//go:build !purego && !race

package probe

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

//go:generate go run -C gen . -out ../kernel_amd64.s -pkg probe

// Vector loads are outside Go's memory model. They are sound here because each
// bit is tested independently of the others, but the race detector cannot see them.
const hasAssembly = true

func detectKernels() kernelSet {
	switch x := &cpu.X86; {
	case !x.HasAVX2 || !x.HasBMI1 || !x.HasBMI2 || !x.HasPOPCNT || !x.HasCX16:
		return portable
	case x.HasAVX512F && x.HasAVX512DQ && x.HasAVX512VL:
		return avx512
	}
	return avx2
}

// The next five jump to their portable kernels if they cannot finish, before they
// use any instruction that an amd64 could lack.
var _, _, _, _, _ = testBytesGo, testIntegerGo, addBytesGo, addIntegerGo, digestBytesGo

// TestBytes reports whether any table has key.
//
//go:noescape
func TestBytes(v *View, key string) (found bool)

// TestInteger is TestBytes for an integer.
//
//go:noescape
func TestInteger(v *View, key uint64) (found bool)

// AddBytes is TryAdd of key in the newest table, and returns its count.
//
//go:noescape
func AddBytes(v *View, key string) (count int64)

// AddInteger is AddBytes for an integer.
//
//go:noescape
func AddInteger(v *View, key uint64) (count int64)

// AddBytes and AddInteger jump to the next two in all but their usual case.
var _, _ = addBytesAsm, addIntegerAsm

//go:noescape
func addBytesAsm(v *View, key string) (count int64)

//go:noescape
func addIntegerAsm(v *View, key uint64) (count int64)

//go:noescape
func digestBytes(v *View, key string) (lo, hi uint64)

// metro128Asm returns done == false for a key that ends near the end of a page.
//
//go:noescape
func metro128Asm(start *seededState, key string) (lo, hi uint64, done bool)

//go:noescape
func testAsm(group *Group, lo, hi uint64) (found bool)

//go:noescape
func testBatchAVX2(t *Table, digests []Digest, found *bool, probes int)

//go:noescape
func testBatchAVX512(t *Table, digests []Digest, found *bool, probes int)

//go:noescape
func prefetchAsm(t *Table, digests []Digest, probes int)

//go:noescape
func prefetchForWriteAsm(t *Table, digests []Digest, probes int)

//go:noescape
func setAsm(t *Table, lo, hi uint64)

// These return a count as TryAdd does, or declined.

//go:noescape
func addAsm(t *Table, lo, hi uint64) (changed bool, count int64)

//go:noescape
func addBatchExclusiveAVX2(t *Table, digests []Digest, changed *bool) (count int64)

//go:noescape
func addBatchExclusiveAVX512(t *Table, digests []Digest, changed *bool) (count int64)

//go:noescape
func orExclusiveAsm(t *Table, dst, src *Line, lines int) (count int64)

//go:noescape
func andExclusiveAsm(t *Table, dst, src *Line, lines int) (count int64)

//go:noescape
func addBatchAtomicallyAsm(t *Table, digests []Digest, changed *bool) (counted int)

// These hash keys in SIMD lanes, a multiple of laneCount of them. Those for bytes take at
// most maxKeysPerCall, and return false if one is longer than maxKernelKey. ahead points to as many
// string headers, whose bytes they prefetch.

//go:noescape
func hashIntegersAVX2(k KeyType, first unsafe.Pointer, seed uint64, out []Digest)

//go:noescape
func hashIntegersAVX512(k KeyType, first unsafe.Pointer, seed uint64, out []Digest)

//go:noescape
func metro64AVX2(k KeyType, first, ahead unsafe.Pointer, stride uintptr, start *seededState, out []Digest) (done bool)

//go:noescape
func metro64AVX512(k KeyType, first, ahead unsafe.Pointer, stride uintptr, start *seededState, out []Digest) (done bool)

//go:noescape
func metro128AVX2(k KeyType, first, ahead unsafe.Pointer, stride uintptr, start *seededState, out []Digest) (done bool)

//go:noescape
func metro128AVX512(k KeyType, first, ahead unsafe.Pointer, stride uintptr, start *seededState, out []Digest) (done bool)

// metro64SequentialAsm has the same limits, and hashes one key after another.
//
//go:noescape
func metro64SequentialAsm(k KeyType, first unsafe.Pointer, stride uintptr, start uint64, out []Digest) (done bool)

// These hash 1 to maxKeysPerCall keys, and return a bit for each key whose length they
// do not cover. Unless lineCount is 0, they prefetch each key's first line.

//go:noescape
func xxh3NarrowBatchAsm(k KeyType, first unsafe.Pointer, stride uintptr, state *seededState, out []Digest, lines *Line, lineCount int) (skipped uint64)

//go:noescape
func xxh3WideBatchAsm(k KeyType, first unsafe.Pointer, stride uintptr, state *seededState, out []Digest, lines *Line, lineCount int) (skipped uint64)
