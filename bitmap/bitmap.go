// Package bitmap is an exact set of dense integer IDs, one bit each: active
// users, sign-in calendars, permission flags. In Redis it is a plain string in
// Redis's own bit order, so SETBIT, GETBIT, BITCOUNT and BITOP work on the same
// keys. Errors match those of package bloomsync.
package bitmap

import (
	"iter"
	"math/bits"

	"github.com/bits-and-blooms/bitset"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/words"
)

// MaxSize is the most IDs that a Bitmap holds. It is Redis's limit of 2^32,
// which takes 512 MiB, or 2^31 on a 32-bit system.
const MaxSize = 1 << (31 + bits.UintSize/64)

// Bitmap is a set of the IDs below its size. It is lock-free and safe for
// concurrent use. A method that reads many IDs sees each as it was at some
// moment of the call. The zero value has size 0.
type Bitmap struct {
	words words.Array
	size  uint64
}

// New returns an empty bitmap for the IDs 0 to size-1, which takes size/8 bytes.
func New(size uint64) (*Bitmap, error) {
	if size > MaxSize {
		return nil, fault.New(fault.ErrTooLarge, "%d IDs is past the limit of %d", size, uint64(MaxSize))
	}
	w, err := words.New((size + 7) / 8)
	if err != nil {
		return nil, err
	}
	return &Bitmap{w, size}, nil
}

// Size is the lowest ID that b cannot hold.
func (b *Bitmap) Size() uint64 { return b.size }

func (b *Bitmap) check(id uint64) error {
	if id >= b.size {
		return fault.New(fault.ErrTooLarge, "ID %d does not fit in a bitmap of size %d", id, b.size)
	}
	return nil
}

// Get reports whether id is set. An ID past the size is not.
func (b *Bitmap) Get(id uint64) bool { return id < b.size && b.words[id/64].Load()>>(id%64)&1 != 0 }

// Set adds id. An ID past the size is an error.
func (b *Bitmap) Set(id uint64) error {
	err := b.check(id)
	if err == nil && !b.Get(id) {
		b.words[id/64].Or(1 << (id % 64))
	}
	return err
}

// Clear removes id. An ID past the size is an error.
func (b *Bitmap) Clear(id uint64) error {
	if b.Get(id) {
		b.words[id/64].And(^(1 << (id % 64)))
	}
	return b.check(id)
}

// Count returns the number of set IDs.
func (b *Bitmap) Count() uint64 { return uint64(b.words.Count()) }

// CountRange returns the number of set IDs from first up to, but not including, end.
func (b *Bitmap) CountRange(first, end uint64) uint64 {
	if end = min(end, b.size); first >= end {
		return 0
	}
	span := b.words[first/64 : (end+63)/64]
	head, tail := ^uint64(0)<<(first%64), ^uint64(0)>>(-end%64)
	if len(span) == 1 {
		return uint64(bits.OnesCount64(span[0].Load() & head & tail))
	}
	edges := bits.OnesCount64(span[0].Load()&head) + bits.OnesCount64(span[len(span)-1].Load()&tail)
	return uint64(edges) + uint64(span[1:len(span)-1].Count())
}

// All yields the set IDs in ascending order.
func (b *Bitmap) All() iter.Seq[uint64] {
	return func(yield func(uint64) bool) {
		for i := range b.words {
			for w := b.words[i].Load(); w != 0; w &= w - 1 {
				if !yield(64*uint64(i) + uint64(bits.TrailingZeros64(w))) {
					return
				}
			}
		}
	}
}

// BitSet returns a copy of b whose length is b's size.
func (b *Bitmap) BitSet() *bitset.BitSet {
	return bitset.FromWithLength(uint(b.size), b.copyInto(make([]uint64, len(b.words)), 0))
}

// copyInto fills buffer with b's words from first on, and zeros past their end.
func (b *Bitmap) copyInto(buffer []uint64, first int) []uint64 {
	rest := b.words[min(first, len(b.words)):]
	n := min(len(rest), len(buffer))
	words.Of(buffer[:n]).CopyFrom(rest)
	clear(buffer[n:])
	return buffer
}

// FromBitSet returns a copy of set whose size is set's length.
func FromBitSet(set *bitset.BitSet) (*Bitmap, error) {
	b, err := New(uint64(set.Len()))
	if err != nil {
		return nil, err
	}
	b.words.CopyFrom(words.Of(set.Words()))
	b.clearPastSize()
	return b, nil
}

func (b *Bitmap) clearPastSize() (had bool) {
	if b.size%64 == 0 {
		return false
	}
	past := ^uint64(0) << (b.size % 64)
	return b.words[len(b.words)-1].And(^past)&past != 0
}

// And returns a new bitmap of the IDs that b and all others have. Here and in
// Or and AndNot, its size is the largest of theirs.
func (b *Bitmap) And(others ...*Bitmap) *Bitmap {
	return b.combine(others, (*bitset.BitSet).InPlaceIntersection)
}

// Or returns a new bitmap of the IDs that b or any of others has.
func (b *Bitmap) Or(others ...*Bitmap) *Bitmap {
	return b.combine(others, (*bitset.BitSet).InPlaceUnion)
}

// AndNot returns a new bitmap of the IDs that b has and none of others has.
func (b *Bitmap) AndNot(others ...*Bitmap) *Bitmap {
	return b.combine(others, (*bitset.BitSet).InPlaceDifference)
}

func (b *Bitmap) combine(others []*Bitmap, apply func(into, operand *bitset.BitSet)) *Bitmap {
	size := b.size
	for _, other := range others {
		size = max(size, other.size)
	}
	// The operands are copied a block at a time, which stays in the cache.
	const blockWords = 2048
	result := make([]uint64, (size+63)/64)
	words.Prepare(words.Of(result))
	operand := make([]uint64, min(blockWords, len(result)))
	for first := 0; first < len(result); first += blockWords {
		block := b.copyInto(result[first:min(len(result), first+blockWords)], first)
		for _, other := range others {
			apply(bitset.From(block), bitset.From(other.copyInto(operand[:len(block)], first)))
		}
	}
	return &Bitmap{words.Of(result), size}
}
