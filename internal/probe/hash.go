package probe

import (
	"encoding/json"
	"math"
	"slices"

	"github.com/bloomsync/bloomsync/internal/fault"
)

// Algorithm is a family of hash functions.
type Algorithm uint8

// The algorithms.
const (
	MetroHash Algorithm = iota
	XXH3
	// SplitMix64 is a bijection of 64-bit integers.
	SplitMix64
)

// Hash is the function from keys to digests. The zero Hash is MetroHash64.
type Hash struct {
	Algorithm Algorithm
	Wide      bool // a digest has 128 bits, not 64
	Integers  bool // keys are integers, not bytes
}

// HashID is a Hash as it is stored.
type HashID uint8

type hashInfo struct {
	Hash
	name          string
	formatVersion int     // the first that has it
	digestCount   float64 // that it can return; infinite if two keys never share one
}

// hashes is in the order of their IDs, from 1.
var hashes = []hashInfo{
	{Hash{Algorithm: MetroHash}, "metro64", 1, 1 << 59}, // its last two steps are not invertible
	{Hash{Algorithm: MetroHash, Wide: true}, "metro128", 1, math.Inf(1)},
	{Hash{Algorithm: SplitMix64, Integers: true}, "splitmix64", 1, math.Inf(1)},
	{Hash{Algorithm: XXH3}, "xxh3-64", 2, 1 << 64},
	{Hash{Algorithm: XXH3, Wide: true}, "xxh3-128", 2, math.Inf(1)},
}

// SelectHash returns the fastest hash of algorithm whose CollisionRate for keyCount keys is
// at most maxRate. Integers have their own, which is faster than any algorithm for bytes.
func SelectHash(algorithm Algorithm, integers bool, keyCount, maxRate float64) Hash {
	if integers {
		return Hash{Algorithm: SplitMix64, Integers: true}
	}
	return Hash{Algorithm: algorithm, Wide: Hash{Algorithm: algorithm}.CollisionRate(keyCount) > maxRate}
}

// Hash returns the hash with this ID. An ID of a later release is ErrVersion.
func (id HashID) Hash() (Hash, error) {
	switch {
	case id == 0:
		return Hash{}, fault.New(fault.ErrCorrupt, "invalid hash ID 0")
	case int(id) > len(hashes):
		return Hash{}, fault.New(fault.ErrVersion, "unknown hash ID %d, expected 1 to %d", id, len(hashes))
	}
	return hashes[id-1].Hash, nil
}

// ID returns the value that is stored for h.
func (h Hash) ID() HashID {
	return HashID(1 + slices.IndexFunc(hashes, func(info hashInfo) bool { return info.Hash == h }))
}

// Name is what users see.
func (h Hash) Name() string { return hashes[h.ID()-1].name }

// FormatVersion is the lowest that can store h.
func (h Hash) FormatVersion() int { return hashes[h.ID()-1].formatVersion }

// CollisionRate is the chance that a new key has the digest of one of keyCount others. No filter can have a lower rate.
func (h Hash) CollisionRate(keyCount float64) float64 { return keyCount / hashes[h.ID()-1].digestCount }

// DigestBytes is the size of a packed digest.
func (h Hash) DigestBytes() int {
	if h.Wide {
		return 16
	}
	return 8
}

// MarshalJSON writes h's ID.
func (h Hash) MarshalJSON() ([]byte, error) { return json.Marshal(h.ID()) }

// UnmarshalJSON is the inverse of MarshalJSON.
func (h *Hash) UnmarshalJSON(data []byte) error {
	var id HashID
	err := json.Unmarshal(data, &id)
	if err == nil {
		*h, err = id.Hash()
	}
	return err
}
