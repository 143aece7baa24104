package probe

import "unsafe"

// kernelSet is the instructions that the kernels use.
type kernelSet uint8

const (
	portable kernelSet = iota
	avx2
	avx512
)

// kernels changes only in tests, and then before they make their views.
var kernels = detectKernels()

func isAccelerated() bool { return hasAssembly && kernels != portable }

// declined is the count of a kernel that has written nothing.
const declined = -1

// The calls are direct because arguments escape through a function value.

func (t *Table) testLines(digests []Digest, found []bool, probes int) {
	switch found = found[:len(digests)]; {
	case !isAccelerated():
		t.testBatchGo(digests, found, probes)
	case kernels == avx512:
		testBatchAVX512(t, digests, unsafe.SliceData(found), probes)
	default:
		testBatchAVX2(t, digests, unsafe.SliceData(found), probes)
	}
}

func (t *Table) addBatchExclusive(digests []Digest, changed *bool) (count int64) {
	if kernels == avx512 {
		return addBatchExclusiveAVX512(t, digests, changed)
	}
	return addBatchExclusiveAVX2(t, digests, changed)
}

// laneCount is the number of keys that are hashed in parallel.
func laneCount() int {
	if kernels == avx512 {
		return 16
	}
	return 8
}

const maxKeysPerCall = 64

// shouldUseLanes samples the first keys. AVX2 has no 64-bit multiply, so its lanes are faster mainly by
// avoiding branches on the length, which cost nothing when all keys have the same.
func (h Hasher) shouldUseLanes(keys Keys) bool {
	if kernels == avx512 || h.Hash != metro64Hash {
		return true
	}
	shortest, longest := findLengthRange(keys, laneCount())
	return shortest != longest && shortest < 256 || shortest >= 28 && shortest < 96
}

// hashInAssembly returns false if a key is too long.
func (h Hasher) hashInAssembly(keys, ahead Keys, out []Digest, inLanes bool) (done bool) {
	var start seededState
	start.seed(h)
	k := keys.Type
	switch isAVX512 := kernels == avx512; {
	case !inLanes:
		return metro64SequentialAsm(k, keys.First, k.Size(), start[0], out)
	case k.Integer() && isAVX512:
		hashIntegersAVX512(k, keys.First, h.Seed, out)
	case k.Integer():
		hashIntegersAVX2(k, keys.First, h.Seed, out)
	case h.Hash == metro128Hash && isAVX512:
		return metro128AVX512(k, keys.First, ahead.First, k.Size(), &start, out)
	case h.Hash == metro128Hash:
		return metro128AVX2(k, keys.First, ahead.First, k.Size(), &start, out)
	case isAVX512:
		return metro64AVX512(k, keys.First, ahead.First, k.Size(), &start, out)
	default:
		return metro64AVX2(k, keys.First, ahead.First, k.Size(), &start, out)
	}
	return true
}
