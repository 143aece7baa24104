// Package words is the array of atomic words under filters and bitmaps.
package words

import (
	"encoding/binary"
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/bloomsync/bloomsync/internal/fault"
)

const alignment = 64

// addressable is the most that one allocation may take: 1 GiB on 32-bit systems.
const addressable = 1 << (30 + 10*(bits.UintSize/64))

// Array is safe for concurrent use, except where a method says that the
// receiver must be private: not yet visible to another goroutine. As bytes,
// words are little-endian on every system.
type Array []atomic.Uint64

// New allocates at least bytes bytes of zeros, aligned to a cache line.
func New(bytes uint64) (Array, error) {
	if bytes > addressable {
		return nil, fault.New(fault.ErrTooLarge, "%d bytes is more than this system can address", bytes)
	}
	n := int(bytes+7) / 8
	a, err := allocate[atomic.Uint64](n + alignment/8)
	if err != nil {
		return nil, err
	}
	skip := int(-uintptr(unsafe.Pointer(&a[0])) % alignment / 8)
	a = a[skip : skip+n : skip+n]
	Prepare(a)
	return a, nil
}

// Of takes over plain words.
func Of(plain []uint64) Array {
	return unsafe.Slice((*atomic.Uint64)(unsafe.Pointer(unsafe.SliceData(plain))), len(plain))
}

// private allows plain stores, which are many times faster than atomic ones.
func (a Array) private() []uint64 {
	return unsafe.Slice((*uint64)(unsafe.Pointer(unsafe.SliceData(a))), len(a))
}

// Count returns the number of set bits.
func (a Array) Count() (n int64) {
	for i := range a {
		n += int64(bits.OnesCount64(a[i].Load()))
	}
	return n
}

// Clear zeroes every word.
func (a Array) Clear() {
	for i := range a {
		a[i].Store(0)
	}
}

// CopyFrom overwrites a, which must be private.
func (a Array) CopyFrom(src Array) {
	dst := a.private()
	for i := range src[:len(dst)] {
		dst[i] = src[i].Load()
	}
}

// Encode copies a into dst.
func (a Array) Encode(dst []byte) {
	dst = dst[:8*len(a)]
	for ; len(a) >= 4 && len(dst) >= 32; a, dst = a[4:], dst[32:] {
		binary.LittleEndian.PutUint64(dst, a[0].Load())
		binary.LittleEndian.PutUint64(dst[8:], a[1].Load())
		binary.LittleEndian.PutUint64(dst[16:], a[2].Load())
		binary.LittleEndian.PutUint64(dst[24:], a[3].Load())
	}
	for i := range a {
		binary.LittleEndian.PutUint64(dst[8*i:], a[i].Load())
	}
}

// Decode overwrites a, which must be private, with src.
func (a Array) Decode(src []byte) {
	dst := a.private()
	src = src[:8*len(dst)]
	if binary.NativeEndian.Uint16([]byte{1, 0}) == 1 {
		copy(unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(dst))), len(src)), src)
		return
	}
	for i := range dst {
		dst[i] = binary.LittleEndian.Uint64(src[8*i:])
	}
}

// OrBytes sets the bits that src has, and reports whether a has any that src lacks.
func (a Array) OrBytes(src []byte) (extra bool) {
	var lacked uint64
	for i := range a {
		have, w := a[i].Load(), binary.LittleEndian.Uint64(src[8*i:])
		if w&^have != 0 {
			a[i].Or(w)
		}
		lacked |= have &^ w
	}
	return lacked != 0
}

// Exceeds reports whether a has a bit that src lacks.
func (a Array) Exceeds(src []byte) bool {
	var lacked uint64
	for i := range a {
		lacked |= a[i].Load() &^ binary.LittleEndian.Uint64(src[8*i:])
	}
	return lacked != 0
}

// CountUnion returns the number of bits that are set in a or in b, which is as long.
func (a Array) CountUnion(b Array) (n int64) {
	for i := range a {
		n += int64(bits.OnesCount64(a[i].Load() | b[i].Load()))
	}
	return n
}

// CountBytes returns the number of set bits in b, which holds whole words.
func CountBytes(b []byte) (n int) {
	for ; len(b) >= 32; b = b[32:] {
		n += bits.OnesCount64(binary.LittleEndian.Uint64(b)) + bits.OnesCount64(binary.LittleEndian.Uint64(b[8:])) +
			bits.OnesCount64(binary.LittleEndian.Uint64(b[16:])) + bits.OnesCount64(binary.LittleEndian.Uint64(b[24:]))
	}
	for ; len(b) >= 8; b = b[8:] {
		n += bits.OnesCount64(binary.LittleEndian.Uint64(b))
	}
	return n
}
