package probe

import (
	"sync/atomic"
	"unsafe"
)

// View is a Group that is prepared for single keys. It must not be copied, nor used before Prepare.
//
// MetroHash is fastest with branches if all keys have one length, and otherwise
// without. So a View records the first length that it sees, and then whether it
// sees another. Those are its only writes.
type View struct {
	Group
	Doubt error // why a negative result cannot be trusted, or nil

	// The assembly reads these. If there is one table, and a key has one line
	// in it with a bit in each word, one of the first two is its lines.
	linesAVX2, linesAVX512 *Line
	lineCount              uint64
	fixedLength            atomic.Int64 // the length that MetroHash64 hashes with branches
	variableLengthLimit    atomic.Int64 // it hashes shorter keys without
	usesAssembly           bool
	xxh3DigestBytes        uint8 // 0 unless usesAssembly and the algorithm is XXH3
	seeded                 seededState
	oneLineWriters         *writerState // top's if it has that layout, and otherwise sealedWriters
	top                    Table        // Tables[0]

	lines       []Line // the same as linesAVX2 or linesAVX512, for Go
	seenLength  atomic.Int64
	isPlainXXH3 bool
}

// Values of seenLength that are not lengths.
const (
	noLength    = -1
	manyLengths = -2
)

// sealedWriters can never be locked.
var sealedWriters = new(Table).SealedView().writers

// Prepare must follow every change of Group. If previous is not nil, v starts with the lengths that it has seen.
func (v *View) Prepare(previous *View) {
	hash := v.Hasher.Hash
	v.seeded.seed(v.Hasher)
	v.isPlainXXH3 = v.Hasher.isPlainXXH3()
	v.usesAssembly = isAccelerated() && hash != metro128Hash && (hash.Integers || !v.Hasher.LowerCase())
	if v.usesAssembly && hash.Algorithm == XXH3 {
		v.xxh3DigestBytes = uint8(hash.DigestBytes())
	}
	v.oneLineWriters = sealedWriters
	hasOneLine := len(v.Tables) > 0 && v.Tables[0].hasOneLine(int(v.Tables[0].geometry.Probes))
	if hasOneLine {
		v.top, v.oneLineWriters = v.Tables[0], v.Tables[0].writers
	}
	if hasOneLine && len(v.Tables) == 1 {
		v.lines = v.Tables[0].lines
		v.linesAVX2, v.lineCount = &v.lines[0], uint64(len(v.lines))
		if kernels == avx512 && hash.Algorithm != XXH3 {
			v.linesAVX2, v.linesAVX512 = nil, v.linesAVX2
		}
	}
	v.fixedLength.Store(noLength)
	v.seenLength.Store(noLength)
	if previous != nil {
		v.recordLength(previous.seenLength.Load())
	}
}

// recordLength is for a length that differs from seenLength. Callers that race can
// leave the slower kernel selected, but both give the same digests.
func (v *View) recordLength(length int64) {
	if v.Hasher.LowerCase() || v.Hasher.Hash.Algorithm != MetroHash {
		return // the length selects no kernel
	}
	fixed, limit := length, int64(0)
	if length == manyLengths || !v.seenLength.CompareAndSwap(noLength, length) {
		v.seenLength.Store(manyLengths)
		fixed, limit = noLength, maxKernelKey+1
	}
	if v.usesAssembly {
		v.fixedLength.Store(fixed)
		v.variableLengthLimit.Store(limit)
	}
}

// Digest hashes *key.
func (v *View) Digest(k KeyType, key unsafe.Pointer) (d Digest) {
	if k.Integer() {
		return v.Hasher.HashInteger(k.Widen(key))
	}
	d.Lo, d.Hi = digestBytes(v, k.Bytes(key))
	return d
}

// TestDigest is Test, and faster for a table of one line.
func (v *View) TestDigest(d Digest) bool {
	if v.lines == nil {
		return v.Test(d)
	}
	return v.lines[scale(d.Lo, uint64(len(v.lines)))].hasAllBits(d.Hi)
}

// The functions below are the portable kernels for single keys. The assembly
// jumps to them for what it does not cover, so their signatures must match.

func digestBytesGo(v *View, key string) (lo, hi uint64) {
	var d Digest
	switch seen := v.seenLength.Load(); {
	case len(key) > maxKernelKey || int64(len(key)) == seen:
	case seen != manyLengths:
		v.recordLength(int64(len(key)))
	case !v.Hasher.Hash.Wide:
		d = widen(metro64Go(key, v.seeded[0]))
		return d.Lo, d.Hi
	case isAccelerated():
		if lo, hi, done := metro128Asm(&v.seeded, key); done {
			return lo, hi
		}
	}
	d = v.Hasher.HashString(key)
	return d.Lo, d.Hi
}

func testBytesGo(v *View, key string) bool {
	var d Digest
	switch { // each call that the first two cases avoid is a tenth of the time
	case v.isPlainXXH3 && len(key) <= maxXXH3Write:
		d = hashXXH3Narrow(key, v.Hasher.Seed)
	case v.seenLength.Load() == manyLengths && !v.Hasher.Hash.Wide:
		d = widen(metro64Go(key, v.seeded[0]))
	default:
		d.Lo, d.Hi = digestBytesGo(v, key)
	}
	if v.lines == nil {
		return v.Test(d)
	}
	return v.lines[scale(d.Lo, uint64(len(v.lines)))].hasAllBits(d.Hi)
}

func testIntegerGo(v *View, key uint64) bool { return v.TestDigest(v.Hasher.HashInteger(key)) }

func addBytesGo(v *View, key string) (count int64) {
	var d Digest
	d.Lo, d.Hi = digestBytes(v, key)
	_, count = v.Tables[0].TryAdd(d)
	return count
}

func addIntegerGo(v *View, key uint64) (count int64) {
	_, count = v.Tables[0].TryAdd(v.Hasher.HashInteger(key))
	return count
}

// Current holds the latest View of a filter.
type Current struct{ atomic.Pointer[View] }
