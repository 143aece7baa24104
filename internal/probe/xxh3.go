package probe

import (
	"math/bits"
	"unsafe"

	"github.com/zeebo/xxh3"
)

// The kernels hash keys of these lengths. Others are rare, or long enough that the call of zeebo/xxh3 costs little.
const minXXH3Length, maxXXH3Length = 4, 240

// xxh3Secret is the part of XXH3's default secret that those lengths use.
var xxh3Secret = [17]uint64{
	0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
	0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
	0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
	0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
	0xc3ebd33483acc5ea,
}

// Indexes in the seededState of XXH3, which starts with the seeded secret.
const (
	stateFlip4To8 = 16 + iota
	stateFlipFirst
	stateFlipLast
	stateSeed
	stateMidSecret                        // for the blocks after a key's first 128 bytes
	stateLastSecret = stateMidSecret + 14 // for the end of such a key
	stateWords      = stateLastSecret + 4
)

// seedSecret fills words from the secret's byte at offset on, with the seed applied.
func seedSecret(words []uint64, offset uint, seed uint64) {
	k, shift := xxh3Secret[offset/8:], offset%8*8
	for i := range words {
		words[i] = (k[i]>>shift | k[i+1]<<(64-shift)) + seed
		seed = -seed
	}
}

// seedXXH3 applies the seed to the secret once, which XXH3 otherwise does for each key.
func (s *seededState) seedXXH3(seed uint64, wide bool) {
	k := &xxh3Secret
	seedSecret(s[:stateFlip4To8], 0, seed)
	seedSecret(s[stateMidSecret:stateLastSecret], 3, seed)
	shortSeed := seed ^ uint64(bits.ReverseBytes32(uint32(seed)))<<32
	if wide {
		seedSecret(s[stateLastSecret:], 103, -seed)
		s[stateFlip4To8], s[stateFlipFirst], s[stateFlipLast] = (k[2]^k[3])+shortSeed, (k[4]^k[5])-seed, (k[6]^k[7])+seed
	} else {
		seedSecret(s[stateLastSecret:][:2], 119, seed)
		s[stateFlip4To8], s[stateFlipFirst], s[stateFlipLast] = (k[1]^k[2])-shortSeed, (k[3]^k[4])+seed, (k[5]^k[6])-seed
	}
	s[stateSeed] = seed
}

// maxXXH3Write bounds the time in zeebo/xxh3's assembly, which the scheduler cannot preempt, to about 50 µs.
const maxXXH3Write = 1 << 20

func (h Hasher) hashXXH3(key string) Digest {
	switch {
	case len(key) > maxXXH3Write:
		return h.streamXXH3(key)
	case h.Hash.Wide:
		sum := xxh3.HashString128Seed(key, h.Seed)
		return Digest{sum.Lo, sum.Hi}
	}
	return hashXXH3Narrow(key, h.Seed)
}

// isPlainXXH3 reports whether hashXXH3Narrow gives h's digests, which saves three calls.
func (h Hasher) isPlainXXH3() bool { return h.Hash == Hash{Algorithm: XXH3} && !h.LowerCase() }

func hashXXH3Narrow(key string, seed uint64) Digest {
	h := xxh3.HashStringSeed(key, seed)
	return Digest{h, h * goldenRatio}
}

func (h Hasher) streamXXH3(key string) Digest {
	stream := xxh3.NewSeed(h.Seed)
	for start := 0; start < len(key); start += maxXXH3Write {
		_, _ = stream.WriteString(key[start:min(len(key), start+maxXXH3Write)]) // it never fails
	}
	if h.Hash.Wide {
		sum := stream.Sum128()
		return Digest{sum.Lo, sum.Hi}
	}
	return widen(stream.Sum64())
}

// minXXH3Batch is the fewest keys for which the batch kernels are faster than a call for each.
const minXXH3Batch = 16

func (h Hasher) hashXXH3Batch(keys Keys, out []Digest, lines []Line) {
	var state seededState
	state.seed(h)
	for start := 0; start < len(out); start += maxKeysPerCall {
		k, part, first := keys.Type, out[start:min(len(out), start+maxKeysPerCall)], keys.From(start).First
		var skipped uint64
		if h.Hash.Wide {
			skipped = xxh3WideBatchAsm(k, first, k.Size(), &state, part, unsafe.SliceData(lines), len(lines))
		} else {
			skipped = xxh3NarrowBatchAsm(k, first, k.Size(), &state, part, unsafe.SliceData(lines), len(lines))
		}
		for ; skipped != 0; skipped &= skipped - 1 {
			i := bits.TrailingZeros64(skipped)
			part[i] = h.hashXXH3(k.Bytes(keys.From(start + i).First))
		}
	}
}
