package probe

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/dgryski/go-metro"
	"github.com/zeebo/xxh3"
)

// forEachKernelSet runs test with each set of kernels forced, and skips those that the build or the processor lacks.
func forEachKernelSet(t *testing.T, test func(*testing.T)) {
	for set, name := range []string{portable: "Go", avx2: "AVX2", avx512: "AVX-512"} {
		t.Run(name, func(t *testing.T) {
			if kernelSet(set) > detectKernels() {
				t.Skipf("the %s kernels cannot run here", name)
			}
			defer func() { kernels = detectKernels() }()
			kernels = kernelSet(set)
			test(t)
		})
	}
}

func randomBytes(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}

var (
	xxh3NarrowHash, xxh3WideHash = Hash{Algorithm: XXH3}, Hash{Algorithm: XXH3, Wide: true}

	byteHashes = []Hash{metro64Hash, metro128Hash, xxh3NarrowHash, xxh3WideHash}
)

func libraryDigest(h Hasher, key []byte) Digest {
	switch h.Hash {
	case metro128Hash:
		lo, hi := metro.Hash128(key, h.Seed)
		return Digest{lo, hi}
	case xxh3NarrowHash:
		return widen(xxh3.HashSeed(key, h.Seed))
	case xxh3WideHash:
		sum := xxh3.Hash128Seed(key, h.Seed)
		return Digest{sum.Lo, sum.Hi}
	}
	return widen(metro.Hash64(key, h.Seed))
}

func newCurrent(h Hasher, seenLength int64, tables ...Table) *Current {
	c, v := new(Current), &View{Group: Group{h, tables}}
	v.Prepare(nil)
	v.recordLength(seenLength)
	c.Store(v)
	return c
}

// assertDigests compares every way to hash keys, singly and in batches, with expected.
func assertDigests(t *testing.T, h Hasher, keys Keys, expected []Digest) {
	t.Helper()
	got := h.Append(nil, keys)
	for _, inLanes := range []bool{true, h.Hash != metro64Hash} { // both ways, whichever is faster
		if out := make([]Digest, min(keys.Len, Chunk)); isAccelerated() && len(out) >= laneCount() && h.Hash.Algorithm != XXH3 {
			if h.hashInSteps(keys, out, inLanes); !slices.Equal(out, expected[:len(out)]) {
				t.Fatalf("hash %v: %d keys are hashed differently, in lanes: %v", h.Hash, keys.Len, inLanes)
			}
		}
	}
	for i := range keys.Len {
		k, key := keys.Type, keys.From(i).First
		size := len(k.Bytes(key))
		if got[i] != expected[i] || h.HashKey(k, key) != expected[i] {
			t.Fatalf("hash %v: key %d of %d, of %d bytes, is %x in a batch and %x singly, expected %x", h.Hash, i, keys.Len, size, got[i], h.HashKey(k, key), expected[i])
		}
		for _, seen := range []int64{noLength, int64(min(size, maxKernelKey)), manyLengths} {
			c := newCurrent(h, seen, newTestTable(Geometry{1, 2, 1, 8}))
			v, before := c.Load(), testKey(c.Load(), k, key)
			addKey(v, k, key)
			if v.Digest(k, key) != expected[i] || before || !v.testGo(expected[i]) || !testKey(c.Load(), k, key) {
				t.Fatalf("hash %v: a view that has seen length %d hashes %d bytes differently", h.Hash, seen, size)
			}
		}
	}
}

func assertLibraryDigests(t *testing.T, seed uint64, keys [][]byte) {
	t.Helper()
	texts, expected := make([]string, len(keys)), make([]Digest, len(keys))
	for _, hash := range byteHashes {
		h := Hasher{seed, hash}
		for i, key := range keys {
			texts[i], expected[i] = unsafe.String(unsafe.SliceData(key), len(key)), libraryDigest(h, key)
		}
		assertDigests(t, h, KeysOf(bytesKey, keys), expected)
		if !slices.Equal(h.Append(nil, KeysOf(stringKey, texts)), expected) {
			t.Fatalf("hash %v: strings are hashed differently", h.Hash)
		}
	}
}

const testedLengths = 301

func TestHashKernelsMatchLibraries(t *testing.T) {
	forEachKernelSet(t, func(t *testing.T) {
		rng, text := rand.New(rand.NewPCG(5, 5)), randomBytes(1, 1<<14)
		keys := [][]byte{nil}
		for n := range testedLengths {
			var even [][]byte
			for range 16 + n%3 {
				even = append(even, text[rng.IntN(len(text)-n):][:n])
			}
			assertLibraryDigests(t, rng.Uint64(), even)
			keys = append(keys, even[:4]...)
		}
		assertLibraryDigests(t, rng.Uint64(), keys)
		rng.Shuffle(len(keys), func(i, j int) { keys[i], keys[j] = keys[j], keys[i] })
		assertLibraryDigests(t, rng.Uint64(), keys)
		for n := range 40 {
			assertLibraryDigests(t, rng.Uint64(), keys[n:2*n])
		}
	})
}

func TestHashKernels_LongKeys(t *testing.T) {
	text := randomBytes(2, 2*maxXXH3Write+1)
	// Long keys come first, last, in runs, between short ones and at the edges of chunks.
	keys := [][]byte{text}
	for _, limit := range []int{1000, maxKernelKey} {
		for n := limit - 40; n < limit+100; n++ {
			keys = append(keys, text[n:2*n], text[:n%70], text[1:n+1])
			for range n % 50 / 45 * 40 {
				keys = append(keys, text[:n%90])
			}
		}
	}
	forEachKernelSet(t, func(t *testing.T) { assertLibraryDigests(t, 7, append(keys, text[:5000])) })
}

func assertArrayDigests[K ~[16]byte | ~[20]byte | ~[32]byte](t *testing.T, flat []byte) {
	t.Helper()
	k := TypeFor[K]()
	for _, hash := range byteHashes {
		h := Hasher{3, hash}
		var expected []Digest
		for key := range slices.Chunk(flat, int(k.Size())) {
			expected = append(expected, libraryDigest(h, key))
		}
		assertDigests(t, h, KeysOf(k, unsafe.Slice((*K)(unsafe.Pointer(&flat[0])), len(expected))), expected)
	}
}

func TestHashKernels_ArraysEqualTheirBytes(t *testing.T) {
	forEachKernelSet(t, func(t *testing.T) {
		for _, n := range []int{1, 5, 16, Chunk + 19} {
			assertArrayDigests[[16]byte](t, randomBytes(3, 16*n))
			assertArrayDigests[[20]byte](t, randomBytes(3, 20*n))
			assertArrayDigests[[32]byte](t, randomBytes(3, 32*n))
		}
	})
}

func assertIntegerDigests[K ~int32 | ~uint32 | ~uint64](t *testing.T, n int) {
	t.Helper()
	h, random := Hasher{9, integerHash}, randomBytes(4, 8*n)
	keys, expected := make([]K, n), make([]Digest, n)
	for i := range keys {
		keys[i] = K(binary.LittleEndian.Uint64(random[8*i:]))
		expected[i] = h.HashInteger(uint64(keys[i]))
	}
	assertDigests(t, h, KeysOf(TypeFor[K](), keys), expected)
}

func TestIntegerKernelsAgree(t *testing.T) {
	forEachKernelSet(t, func(t *testing.T) {
		for _, n := range []int{1, 7, 8, 16, 31, Chunk + 19} {
			assertIntegerDigests[int32](t, n)
			assertIntegerDigests[uint32](t, n)
			assertIntegerDigests[uint64](t, n)
		}
	})
}

// The bytes of text are keys, and also their lengths.
func FuzzHashKernelsMatchLibraries(f *testing.F) {
	f.Add(randomBytes(5, 400), uint64(1), uint16(testedLengths))
	f.Fuzz(func(t *testing.T, text []byte, seed uint64, longest uint16) {
		var keys [][]byte
		for i := 0; i+2 <= len(text) && len(keys) < 40; i += 2 {
			n := int(binary.LittleEndian.Uint16(text[i:])) % (int(longest) + 1)
			keys = append(keys, text[i:min(len(text), i+n)])
		}
		forEachKernelSet(t, func(t *testing.T) { assertLibraryDigests(t, seed, keys) })
	})
}

func TestView_SelectsBranchFreeKernelForVariableLengths(t *testing.T) {
	c := newCurrent(Hasher{1, metro64Hash}, noLength, newTestTable(Geometry{1, 1, 1, 8}))
	for _, step := range []struct {
		key      string
		expected int64
	}{{"four", 4}, {"more", 4}, {"three", manyLengths}, {"four", manyLengths}} {
		testKey(c.Load(), stringKey, unsafe.Pointer(&step.key))
		v, next := c.Load(), &View{Group: c.Load().Group}
		if next.Prepare(v); v.seenLength.Load() != step.expected || next.seenLength.Load() != step.expected {
			t.Errorf("after %q: seen %d, and %d in the next view", step.key, v.seenLength.Load(), next.seenLength.Load())
		}
		if got := max(v.fixedLength.Load(), v.variableLengthLimit.Load()); isAccelerated() && got <= 0 {
			t.Errorf("after %q the assembly still declines every key", step.key)
		}
	}
}

func TestPackRoundTrip(t *testing.T) {
	for _, hash := range byteHashes {
		h := Hasher{1, hash}
		digests := h.Append(nil, KeysOf(stringKey, []string{"", "a", "bc"}))
		if got := h.Unpack(nil, string(h.Pack(nil, digests))); !slices.Equal(got, digests) {
			t.Errorf("hash %v: got %x, expected %x", h.Hash, got, digests)
		}
	}
}

var integerHash = SelectHash(MetroHash, true, 0, 0)

func testKey(v *View, k KeyType, key unsafe.Pointer) bool {
	if k.Integer() {
		return TestInteger(v, k.Widen(key))
	}
	return TestBytes(v, k.Bytes(key))
}

func addKey(v *View, k KeyType, key unsafe.Pointer) (count int64) {
	if k.Integer() {
		return AddInteger(v, k.Widen(key))
	}
	return AddBytes(v, k.Bytes(key))
}
