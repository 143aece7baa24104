package redisbloom

import "encoding/binary"

const murmurMultiplier = 0xc6a4a7935bd1e995

// murmur64A is Austin Appleby's MurmurHash64A on a little-endian machine.
func murmur64A(key []byte, seed uint64) uint64 {
	const m, r = murmurMultiplier, 47
	h := seed ^ uint64(len(key))*m
	for ; len(key) >= 8; key = key[8:] {
		k := binary.LittleEndian.Uint64(key) * m
		h = (h ^ (k^k>>r)*m) * m
	}
	if len(key) > 0 {
		for i, b := range key {
			h ^= uint64(b) << (8 * i & 63)
		}
		h *= m
	}
	h = (h ^ h>>r) * m
	return h ^ h>>r
}

// digest is RedisBloom's pair of hashes. Probe i is at a + i·b.
type digest struct{ a, b uint64 }

func digestOf(key []byte) digest {
	a := murmur64A(key, murmurMultiplier)
	return digest{a, murmur64A(key, a)}
}
