//go:build !amd64 || purego || race

package probe

import "unsafe"

const hasAssembly = false

func detectKernels() kernelSet { return portable }

// TestBytes reports whether any table has key.
func TestBytes(v *View, key string) bool { return testBytesGo(v, key) }

// TestInteger is TestBytes for an integer.
func TestInteger(v *View, key uint64) bool { return testIntegerGo(v, key) }

// AddBytes is TryAdd of key in the newest table, and returns its count.
func AddBytes(v *View, key string) (count int64) { return addBytesGo(v, key) }

// AddInteger is AddBytes for an integer.
func AddInteger(v *View, key uint64) (count int64) { return addIntegerGo(v, key) }

func digestBytes(v *View, key string) (lo, hi uint64) { return digestBytesGo(v, key) }

func testAsm(*Group, uint64, uint64) bool                          { panic("unreachable") }
func testBatchAVX2(*Table, []Digest, *bool, int)                   { panic("unreachable") }
func testBatchAVX512(*Table, []Digest, *bool, int)                 { panic("unreachable") }
func prefetchAsm(*Table, []Digest, int)                            { panic("unreachable") }
func prefetchForWriteAsm(*Table, []Digest, int)                    { panic("unreachable") }
func addAsm(*Table, uint64, uint64) (bool, int64)                  { panic("unreachable") }
func addBatchExclusiveAVX2(*Table, []Digest, *bool) int64          { panic("unreachable") }
func addBatchExclusiveAVX512(*Table, []Digest, *bool) int64        { panic("unreachable") }
func orExclusiveAsm(*Table, *Line, *Line, int) int64               { panic("unreachable") }
func andExclusiveAsm(*Table, *Line, *Line, int) int64              { panic("unreachable") }
func addBatchAtomicallyAsm(*Table, []Digest, *bool) int            { panic("unreachable") }
func hashIntegersAVX2(KeyType, unsafe.Pointer, uint64, []Digest)   { panic("unreachable") }
func hashIntegersAVX512(KeyType, unsafe.Pointer, uint64, []Digest) { panic("unreachable") }
func metro64AVX2(KeyType, unsafe.Pointer, unsafe.Pointer, uintptr, *seededState, []Digest) bool {
	panic("unreachable")
}
func metro64AVX512(KeyType, unsafe.Pointer, unsafe.Pointer, uintptr, *seededState, []Digest) bool {
	panic("unreachable")
}
func metro128AVX2(KeyType, unsafe.Pointer, unsafe.Pointer, uintptr, *seededState, []Digest) bool {
	panic("unreachable")
}
func metro128AVX512(KeyType, unsafe.Pointer, unsafe.Pointer, uintptr, *seededState, []Digest) bool {
	panic("unreachable")
}
func setAsm(*Table, uint64, uint64)                           { panic("unreachable") }
func metro128Asm(*seededState, string) (uint64, uint64, bool) { panic("unreachable") }
func metro64SequentialAsm(KeyType, unsafe.Pointer, uintptr, uint64, []Digest) bool {
	panic("unreachable")
}
func xxh3NarrowBatchAsm(KeyType, unsafe.Pointer, uintptr, *seededState, []Digest, *Line, int) uint64 {
	panic("unreachable")
}
func xxh3WideBatchAsm(KeyType, unsafe.Pointer, uintptr, *seededState, []Digest, *Line, int) uint64 {
	panic("unreachable")
}
