package bloomsync_test

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
)

var lowerCase = bloomsync.Seed(bloomsync.LowerCaseSeed)

// newMixedCaseKeys covers each length up to 300, and the bytes next to the ASCII letters.
func newMixedCaseKeys() (mixed, lower []string) {
	random := rand.New(rand.NewPCG(1, 1))
	for length := range 300 {
		for _, insertion := range []string{"", "A", "Z", "@", "[", "`", "{", "É", "İ", "\u212a", "\xff"} {
			key := make([]byte, length)
			for i := range key {
				key[i] = "abz09.-"[random.IntN(7)]
			}
			index := random.IntN(length + 1)
			mixed = append(mixed, string(key[:index])+insertion+string(key[index:]))
			lower = append(lower, strings.ToLower(mixed[len(mixed)-1]))
		}
	}
	return mixed, lower
}

func TestLowerCaseSeed_EveryCallConvertsKeys(t *testing.T) {
	mixed, lower := newMixedCaseKeys()
	for i, rate := range []float64{1e-4, 1e-12, 1e-4, 1e-12} { // 64-bit and 128-bit digests of each algorithm
		opts := []bloomsync.FilterOption{lowerCase, bloomsync.XXH3()}[:1+i/2]
		expected := filtertest.NewFilter(lower, 10_000, rate, opts...)
		filtertest.AssertContainsAll(t, expected, mixed)
		if index := slices.IndexFunc(mixed, func(key string) bool { return !expected.Test(key) }); index >= 0 {
			t.Fatalf("Test(%q) is false", mixed[index])
		}
		for name, add := range map[string]func(*bloomsync.Filter[string]){
			"AddBatch":      func(f *bloomsync.Filter[string]) { f.AddBatch(mixed) },
			"AddAll":        func(f *bloomsync.Filter[string]) { f.AddAll(slices.Values(mixed)) },
			"AddIfNewBatch": func(f *bloomsync.Filter[string]) { f.AddIfNewBatch(mixed, make([]bool, len(mixed))) },
			"Add": func(f *bloomsync.Filter[string]) {
				for _, key := range mixed {
					f.Add(key)
				}
			},
			"AddIfNew": func(f *bloomsync.Filter[string]) {
				for _, key := range mixed {
					f.AddIfNew(key)
				}
			},
		} {
			f := filtertest.NewFilter(nil, 10_000, rate, opts...)
			add(f)
			if !bytes.Equal(expect.Must(f.MarshalBinary()), expect.Must(expected.MarshalBinary())) {
				t.Errorf("rate=%v: %s of mixed-case keys sets other bits than their lower-case forms", rate, name)
			}
		}
	}
}

func TestLowerCaseSeed_ConvertsBytesAndArraysWithoutModifyingThem(t *testing.T) {
	const key = "Evil.Example.Org"
	file := expect.Must(filtertest.NewFilter([]string{strings.ToLower(key)}, 100, 1e-6, lowerCase).MarshalBinary())
	keyBytes := []byte(key)
	if !expect.Must(bloomsync.Read[[]byte](bytes.NewReader(file))).Test(keyBytes) || string(keyBytes) != key {
		t.Errorf("the []byte key is absent, or was changed to %q", keyBytes)
	}
	if !expect.Must(bloomsync.Read[[16]byte](bytes.NewReader(file))).Test([16]byte(keyBytes)) {
		t.Error("the array key is absent")
	}
}

func TestLowerCaseSeed_ASCIIKeysDoNotAllocate(t *testing.T) {
	f := filtertest.NewFilter(nil, 1000, 0.01, lowerCase)
	keys, found := append(expect.Named("Evil.Example", 40), strings.Repeat("A", 256)), make([]bool, 41)
	allocations := testing.AllocsPerRun(10, func() {
		f.Add(keys[0])
		f.Test(keys[40])
		f.AddIfNew(keys[1])
		f.AddBatch(keys)
		f.TestBatch(keys, found)
	})
	if allocations > 0 {
		t.Errorf("%v allocations, expected 0", allocations)
	}
}
