// Package probe turns keys into digests and digests into bits. The Go code is
// the specification; the assembly kernels must set and test the same bits.
package probe

import (
	"encoding/binary"
	"slices"
	"unsafe"

	"github.com/dgryski/go-metro"
)

// Digest is the hash of a key. It determines all of the key's bits.
type Digest struct {
	Lo uint64 // selects the shard and the first line
	Hi uint64 // selects the bits of the first line
}

const goldenRatio = 0x9e3779b97f4a7c15 // 2^64 / φ

// widen makes a digest of a 64-bit hash. One multiplication is enough: the low bits of
// the product are independent of the high bits of h, which select the line.
func widen(h uint64) Digest { return Digest{h, h * goldenRatio} }

// mix is the finalizer of SplitMix64, a bijection.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// Hasher is a seeded Hash. It is constant for the lifetime of a filter.
type Hasher struct {
	Seed uint64 `json:"seed,string"`
	Hash Hash   `json:"hash"`
}

// HashInteger returns the digest of an integer key.
func (h Hasher) HashInteger(key uint64) Digest { return widen(mix(key*goldenRatio + h.Seed)) }

// HashString returns the digest of a string or []byte key.
func (h Hasher) HashString(key string) Digest {
	if h.LowerCase() && !isLowerCaseASCII(key) {
		return h.hashLowerCased(key)
	}
	return h.hashBytes(key)
}

func (h Hasher) hashBytes(key string) Digest {
	switch {
	case h.Hash.Algorithm == XXH3:
		return h.hashXXH3(key)
	case h.Hash.Wide:
		lo, hi := metro.Hash128(unsafe.Slice(unsafe.StringData(key), len(key)), h.Seed)
		return Digest{lo, hi}
	case len(key) > maxKernelKey:
		return widen(metro64Go(key, metro64Start(h.Seed)))
	}
	return widen(metro64(key, h.Seed))
}

// metro64 is metro.Hash64Str, which would make key escape.
func metro64(key string, seed uint64) uint64 {
	return metro.Hash64(unsafe.Slice(unsafe.StringData(key), len(key)), seed)
}

// DigestBytes is the number of bytes in a packed digest.
func (h Hasher) DigestBytes() int { return h.Hash.DigestBytes() }

// seededState is what the kernels need of the seed, computed once for many keys.
type seededState [stateWords]uint64

func (s *seededState) seed(h Hasher) {
	if h.Hash.Algorithm == XXH3 {
		s.seedXXH3(h.Seed, h.Hash.Wide)
	} else {
		s.seedMetro(h.Seed, h.Hash.Wide)
	}
}

// Pack appends the digests to b, DigestBytes each.
func (h Hasher) Pack(b []byte, digests []Digest) []byte {
	start, width := len(b), h.DigestBytes()
	b = slices.Grow(b, len(digests)*width)[:start+len(digests)*width]
	for i, d := range digests {
		packed := b[start+i*width:]
		if binary.LittleEndian.PutUint64(packed, d.Lo); width > 8 {
			binary.LittleEndian.PutUint64(packed[8:], d.Hi)
		}
	}
	return b
}

// Unpack is the inverse of Pack. It ignores a partial digest at the end.
func (h Hasher) Unpack(digests []Digest, packed string) []Digest {
	b, width := unsafe.Slice(unsafe.StringData(packed), len(packed)), h.DigestBytes()
	digests = slices.Grow(digests, len(b)/width)
	for ; len(b) >= width; b = b[width:] {
		d := widen(binary.LittleEndian.Uint64(b))
		if h.Hash.Wide {
			d.Hi = binary.LittleEndian.Uint64(b[8:])
		}
		digests = append(digests, d)
	}
	return digests
}
