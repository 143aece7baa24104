package probe

import (
	"math"
	"slices"
	"unsafe"
)

// HashKey returns the digest of *key. [View.Digest] is faster.
func (h Hasher) HashKey(k KeyType, key unsafe.Pointer) Digest {
	if k.Integer() {
		return h.HashInteger(k.Widen(key))
	}
	return h.HashString(k.Bytes(key))
}

// HashChunk hashes as many keys as out holds, at most Chunk, and returns the digests.
func (h Hasher) HashChunk(keys Keys, out []Digest) []Digest {
	return h.hashChunkAndPrefetch(keys, out, nil)
}

// prefetchesWhileHashing reports whether hashChunkAndPrefetch uses its lines.
func (h Hasher) prefetchesWhileHashing() bool { return isAccelerated() && h.Hash.Algorithm == XXH3 }

// hashChunkAndPrefetch is HashChunk that may also prefetch each key's first line among lines.
func (h Hasher) hashChunkAndPrefetch(keys Keys, out []Digest, lines []Line) []Digest {
	out = out[:min(len(out), keys.Len)]
	switch {
	case h.prefetchesWhileHashing() && len(out) >= minXXH3Batch:
		h.hashXXH3Batch(keys, out, lines)
	case isAccelerated() && len(out) >= laneCount() && h.Hash.Algorithm != XXH3:
		h.hashInSteps(keys, out, h.shouldUseLanes(keys))
	case keys.Type == word64Key:
		for i, key := range unsafe.Slice((*uint64)(keys.First), len(out)) {
			out[i] = h.HashInteger(key)
		}
	default:
		h.hashEachKey(keys, out)
	}
	if h.LowerCase() && !keys.Type.Integer() {
		h.rehashMixedCase(keys, out)
	}
	return out
}

func (h Hasher) hashInSteps(keys Keys, out []Digest, inLanes bool) {
	step, maxKeys := laneCount(), maxKeysPerCall
	if keys.Type.Integer() {
		maxKeys = Chunk
	}
	for done := 0; done < len(out); {
		done = min(done, len(out)-step) // the last step overlaps the previous one
		part := out[done:][:min(maxKeys, (len(out)-done)&-step)]
		ahead := keys.From(min(done+len(part), keys.Len-len(part)))
		if !h.hashInAssembly(keys.From(done), ahead, part, inLanes) {
			h.hashEachKey(keys.From(done), part)
		}
		done += len(part)
	}
}

func (h Hasher) hashEachKey(keys Keys, out []Digest) {
	k := keys.Type
	hasVariableLengths := false
	if h.Hash == metro64Hash && k <= bytesKey && len(out) > 2 {
		shortest, longest := findLengthRange(keys, 3)
		hasVariableLengths = shortest != longest
	}
	isPlainXXH3 := h.isPlainXXH3()
	for i := range out {
		switch key := unsafe.Add(keys.First, uintptr(i)*k.Size()); {
		case hasVariableLengths:
			out[i] = widen(metro64Go(*(*string)(key), metro64Start(h.Seed)))
		case isPlainXXH3 && len(k.Bytes(key)) <= maxXXH3Write:
			out[i] = hashXXH3Narrow(k.Bytes(key), h.Seed)
		default:
			out[i] = h.HashKey(k, key)
		}
	}
}

// findLengthRange returns the extreme lengths of the first n keys.
func findLengthRange(keys Keys, n int) (shortest, longest int) {
	shortest = math.MaxInt
	for i := range n {
		length := len(keys.Type.Bytes(keys.From(i).First))
		shortest, longest = min(shortest, length), max(longest, length)
	}
	return shortest, longest
}

// Append appends the digests of any number of keys.
func (h Hasher) Append(digests []Digest, keys Keys) []Digest {
	start := len(digests)
	digests = slices.Grow(digests, keys.Len)[:start+keys.Len]
	for i := 0; i < keys.Len; i += Chunk {
		out := digests[start+i:]
		h.HashChunk(keys.From(i), out[:min(len(out), Chunk)])
	}
	return digests
}
