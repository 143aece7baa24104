package layer

import (
	"math"
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/words"
)

// Bits is the memory of one layer. Unless a method says otherwise, it is safe
// for concurrent use.
type Bits struct {
	geometry probe.Geometry
	words    words.Array
	table    probe.Table

	keysPerCounted int64 // keys in all shards for each one in the counted shards

	reserved atomic.Int64 // counted bits that writes in progress may still set
}

// NewBits allocates an empty layer.
func NewBits(g probe.Geometry) (*Bits, error) {
	w, err := words.New(g.Bytes())
	if err != nil {
		return nil, err
	}
	return newBitsOver(w, g), nil
}

// BitsFromWords takes ownership of words.
func BitsFromWords(w words.Array, g probe.Geometry) *Bits {
	b := newBitsOver(w, g)
	b.Recount()
	return b
}

func newBitsOver(w words.Array, g probe.Geometry) *Bits {
	lines, counted := unsafe.Slice((*probe.Line)(unsafe.Pointer(&w[0])), g.Lines()), CountedShards(g)
	b := &Bits{geometry: g, words: w, table: probe.NewTable(g, lines, counted), keysPerCounted: int64(g.Shards) / int64(counted)}
	if isTiny(g) {
		b.table.RefuseConcurrentAdds()
	}
	return b
}

// Shard returns the words of shard i. Change them only inside Edit, or while
// the layer is private and then call Recount.
func (b *Bits) Shard(i int) words.Array {
	n := b.geometry.ShardBytes() / 8
	return b.words[i*n : (i+1)*n]
}

// Words returns the words of all shards, with the restrictions of Shard.
func (b *Bits) Words() words.Array { return b.words }

// Edit runs change, which may write the words atomically, and then recounts.
func (b *Bits) Edit(change func()) { b.table.Edit(change) }

// Recount reads the fill from the bits.
func (b *Bits) Recount() { b.Edit(func() {}) }

// Keys estimates the number of distinct keys.
func (b *Bits) Keys() float64 { return KeysAt(b.geometry, b.table.SetBits()) }

// estimateKeys is slower than Keys for a layer that is nearly empty, and accurate for it too.
func (b *Bits) estimateKeys() float64 {
	shardWords := b.geometry.ShardBytes() / 8
	keys, _ := EstimateKeys(b.geometry, b.table.SetBits(), func(first, end int) (int64, error) {
		return b.words[first*shardWords : end*shardWords].Count(), nil
	})
	return keys
}

// Add adds any number of digests.
func (b *Bits) Add(digests []probe.Digest) {
	var changed [probe.Chunk]bool
	for i := 0; i < len(digests); i += probe.Chunk {
		b.AddChunk(digests[i:min(len(digests), i+probe.Chunk)], &changed)
	}
}

// AddChunk adds at most a chunk of digests, and records which of them set a bit.
func (b *Bits) AddChunk(digests []probe.Digest, changed *[probe.Chunk]bool) {
	b.table.PrefetchForWrite(digests)
	b.table.AddBatch(digests, changed)
}

// Or adds the keys of a layer of the same geometry.
func (b *Bits) Or(other *Bits) { b.table.Or(&other.table) }

// Set adds d, for writers that all hold one lock and never read the fill.
func (b *Bits) Set(d probe.Digest) { b.table.Set(d) }

// Table is for building a probe.Group.
func (b *Bits) Table() probe.Table { return b.table }

// scannedShards is the largest layer whose rate estimateRate reads from the bits: 1 MiB.
const scannedShards = 4

// estimateRate returns the false positive rate of a layer that holds keys. Small
// layers deviate from the model, so they are scanned.
func (b *Bits) estimateRate(keys float64) float64 {
	if b.geometry.Shards <= scannedShards {
		return b.ExactRate()
	}
	rate, _ := modelRate(b.geometry, keys)
	return rate
}

// ExactRate scans all bits for the chance that a random digest tests true.
func (b *Bits) ExactRate() float64 { return measureRate(b.geometry, b.words, b.words) }

// measureRate is ExactRate for the union of a and b, which hold the same shards of g.
func measureRate(g probe.Geometry, a, b words.Array) (rate float64) {
	partWords, shardWords := 8/int(g.Bits), g.ShardBytes()/8
	perBit := 1 / float64(64*partWords)
	for shard := 0; shard < len(a); shard += shardWords {
		var sum float64
		for line := shard; line < shard+shardWords; line += 8 {
			pass := 1.0
			for part := line; part < line+8; part += partWords {
				set := 0
				for w := part; w < part+partWords; w++ {
					set += bits.OnesCount64(a[w].Load() | b[w].Load())
				}
				pass *= float64(set) * perBit
			}
			sum += pass
		}
		rate += math.Pow(sum/float64(g.ShardLines), float64(g.Probes)) / float64(len(a)/shardWords)
	}
	return rate
}

// SetInImage sets the bits of digests, all of one shard, in that shard's bytes.
func SetInImage(g probe.Geometry, image []byte, digests []probe.Digest) {
	for _, d := range digests {
		for i := range int(g.Probes) {
			spot := g.Locate(d, i)
			spot.SetIn(image[spot.Line%uint64(g.ShardLines)*probe.LineBytes:])
		}
	}
}
