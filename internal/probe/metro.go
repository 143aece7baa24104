package probe

import (
	"encoding/binary"
	"math/bits"
	"unsafe"
)

// maxKernelKey is the longest key, in bytes, that is hashed in assembly. The
// scheduler cannot interrupt assembly, so every garbage collection waits for it.
const maxKernelKey = 4096

var metro64Hash, metro128Hash = Hash{Algorithm: MetroHash}, Hash{Algorithm: MetroHash, Wide: true}

// The constants of MetroHash64.
const k0, k1, k2, k3 = 0xd6d018f5, 0xa2aa033b, 0x62992fc1, 0x30bc5b29

func metro64Start(seed uint64) uint64 { return (seed + k2) * k0 }

// seedMetro sets the four words of MetroHash before the first byte.
func (s *seededState) seedMetro(seed uint64, wide bool) {
	if wide {
		const k0, k1, k2, k3 = 0xc83a91e1, 0x8648dbdb, 0x7bdec03b, 0x2f5870a5
		s[0], s[1], s[2], s[3] = (seed-k0)*k3, (seed+k1)*k2, (seed+k0)*k2, (seed-k1)*k3
		return
	}
	start := metro64Start(seed)
	s[0], s[1], s[2], s[3] = start, start, start, start
}

// metro64Go is metro.Hash64, from the state h, for keys whose lengths the processor
// cannot predict: it has no branch for the last 15 bytes. It is also for long keys,
// since on amd64 go-metro has only assembly.
func metro64Go(key string, h uint64) uint64 {
	le, p, n := binary.LittleEndian, unsafe.Pointer(unsafe.StringData(key)), len(key)
	if n >= 32 {
		v0, v1, v2, v3 := h, h, h, h
		for at := 0; at <= n-32; at += 32 {
			b := (*[32]byte)(unsafe.Add(p, at))
			v0 = rotateRight(v0+le.Uint64(b[:])*k0, 29) + v2
			v1 = rotateRight(v1+le.Uint64(b[8:])*k1, 29) + v3
			v2 = rotateRight(v2+le.Uint64(b[16:])*k2, 29) + v0
			v3 = rotateRight(v3+le.Uint64(b[24:])*k3, 29) + v1
		}
		v2 ^= rotateRight((v0+v3)*k0+v1, 37) * k1
		v3 ^= rotateRight((v1+v2)*k1+v0, 37) * k0
		v0 ^= rotateRight((v0+v2)*k0+v3, 37) * k1
		v1 ^= rotateRight((v1+v3)*k1+v2, 37) * k0
		h += v0 ^ v1
	}

	if n&16 != 0 {
		b := (*[16]byte)(unsafe.Add(p, n&^31))
		v0 := rotateRight(h+le.Uint64(b[:])*k2, 29) * k3
		v1 := rotateRight(h+le.Uint64(b[8:])*k2, 29) * k3
		v0 ^= rotateRight(v0*k0, 21) + v1
		h += v1 ^ (rotateRight(v1*k3, 21) + v0)
	}

	// The rest has a part for each low bit of n. One that it lacks is read
	// from elsewhere, and multiplied by zeros.
	var w8, w4, w2, w1 uint64
	if n >= 8 {
		w8 = le.Uint64((*[8]byte)(unsafe.Add(p, n&^7-8))[:])
		w4 = uint64(le.Uint32((*[4]byte)(unsafe.Add(p, n&^3-4))[:]))
		w2 = uint64(le.Uint16((*[2]byte)(unsafe.Add(p, n&^1-2))[:]))
		w1 = uint64(key[n-1])
	} else if n > 0 {
		at := func(i int) uint64 { return uint64(key[min(i, n-1)]) }
		w4, w2, w1 = at(0)|at(1)<<8|at(2)<<16|at(3)<<24, at(n&4)|at(n&4+1)<<8, at(n)
	}
	k := &partMultipliers[n&15]
	h += w8 * k[0]
	h ^= rotateRight(h, 55) * k[1]
	h += w4 * k[2]
	h ^= rotateRight(h, 26) * k[3]
	h += w2 * k[4]
	h ^= rotateRight(h, 48) * k[5]
	h += w1 * k[6]
	h ^= rotateRight(h, 37) * k[7]
	h = (h ^ rotateRight(h, 28)) * k0
	return h ^ rotateRight(h, 29)
}

// partMultipliers has, for each length under 16, two for each of the parts of 8, 4, 2 and 1 bytes.
var partMultipliers = func() (table [16][8]uint64) {
	for n := range uint64(16) {
		for i := range 4 {
			has := n >> (3 - i) & 1
			table[n][2*i], table[n][2*i+1] = has*k3, has*k1
		}
	}
	return table
}()

func rotateRight(x uint64, by int) uint64 { return bits.RotateLeft64(x, -by) }
