package protocol

import (
	"slices"

	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// held is a replica's copy of one layer.
type held struct {
	Layer // as the state has it
	bits  *layer.Bits

	// A layer is loaded once its shards have been read. It is current while they
	// were read at the state's revision.
	loaded   bool
	revision Stamp
	versions []ShardVersion
	fetching bool
	logged   bool    // the log that the copy follows has all of its entries
	waiting  []Entry // wait until it is loaded and no fetch is writing it
	previous *held   // whose memory it is being loaded into

	newest    Stamp   // of the keys in bits that the journal lacks
	lastEntry Stamp   // of those applied
	dirtyAt   []Stamp // the last entry for each shard
	lacking   []int   // shards with bits that Redis lacks; empty but not nil if only a revision is lacking
	marks     []marks // recent ones that it has had all the keys for

	damage damage
}

type marks struct {
	layerID                   string // which changes when a layer is put back
	through, merged, revision Stamp
}

func marksOf(l Layer) marks { return marks{l.ID, l.Through, l.Merged, l.Revision} }

// damage is shards that failed their check.
type damage struct {
	shards []int
	err    error
	// The layer may just have been retired, so the finding counts only once this
	// exchange, which began after it, has reached the log's end.
	exchange uint64
}

func hold(l Layer, bits *layer.Bits) *held {
	return &held{Layer: l, bits: bits, dirtyAt: make([]Stamp, l.Shards), versions: make([]ShardVersion, l.Shards)}
}

func (h *held) current() bool { return h.loaded && h.revision == h.Revision }

// newestKey is at or after the stamp of every key in h.
func (h *held) newestKey() Stamp { return max(h.newest, h.lastEntry) }

func (h *held) apply(digests []probe.Digest, at Stamp) {
	h.bits.Add(digests)
	h.noteEntry(digests, at)
}

func (h *held) noteEntry(digests []probe.Digest, at Stamp) {
	h.lastEntry = max(h.lastEntry, at)
	if len(digests) >= 8*len(h.dirtyAt) { // hardly a shard is spared
		for shard := range h.dirtyAt {
			h.dirtyAt[shard] = h.lastEntry
		}
		return
	}
	for _, d := range digests {
		h.dirtyAt[h.Shard(d)] = h.lastEntry
	}
}

// unsaved returns the shards with digests since the layer's last checkpoint.
func (h *held) unsaved() (shards []int) {
	for shard, at := range h.dirtyAt {
		if at > h.Through {
			shards = append(shards, shard)
		}
	}
	return shards
}

// noteMarks records that h has all the keys that its shards must have now.
func (h *held) noteMarks() {
	if h.current() && len(h.waiting) == 0 {
		h.addMarks(marksOf(h.Layer))
	}
}

func (h *held) addMarks(all ...marks) {
	const kept = 32
	for _, m := range all {
		if !slices.Contains(h.marks, m) {
			h.marks = append(h.marks[max(0, len(h.marks)-kept+1):], m)
		}
	}
}

// canRewrite reports whether h has all the keys that l's shards must have.
func (h *held) canRewrite(l Layer, j *journal) bool {
	followed := l.Through == h.lastEntry || j.applied(l.Through, h)
	return h.ID == l.ID && h.revision == l.Revision && h.Merged == l.Merged && followed || slices.Contains(h.marks, marksOf(l))
}

// coveredBy reports whether other, of the same geometry, and digests together have all of h's bits.
func (h *held) coveredBy(other *layer.Bits, digests []probe.Digest) bool {
	if other == h.bits {
		return true
	}
	image, byShard := make([]byte, h.ShardBytes()), groupByShard(h.Geometry, digests)
	for shard := range int(h.Shards) {
		other.Shard(shard).Encode(image)
		if layer.SetInImage(h.Geometry, image, byShard[shard]); h.bits.Shard(shard).Exceeds(image) {
			return false
		}
	}
	return true
}

// fitsInto reports whether the union of h and other keeps the rate of the fuller one.
func (h *held) fitsInto(other *held) bool {
	fuller, larger := max(h.bits.Keys(), other.bits.Keys()), h.Shape
	if other.Capacity > h.Capacity {
		larger = other.Shape
	}
	return larger.CanAccept(fuller, unionKeys(h.Geometry, h.bits, other.bits)-fuller)
}

// unionKeys estimates the keys that are in a or in b.
func unionKeys(g probe.Geometry, a, b *layer.Bits) float64 {
	var set int64
	for shard := range layer.CountedShards(g) {
		set += a.Shard(shard).CountUnion(b.Shard(shard))
	}
	return layer.KeysAt(g, set)
}

// roomLeftIn returns the capacity that other must have for the union with h to keep
// the rate whatever writers add to it. A tenth too many keys is within a loss's allowance.
func (h *held) roomLeftIn(other *held) uint64 {
	capacity := float64(max(h.Capacity, other.Capacity))
	left := capacity - (unionKeys(h.Geometry, h.bits, other.bits) - other.bits.Keys())
	if float64(other.Capacity) <= max(1, left)+capacity/10 {
		return other.Capacity
	}
	return uint64(max(1, left))
}

func groupByShard(g probe.Geometry, digests []probe.Digest) map[int][]probe.Digest {
	groups := map[int][]probe.Digest{}
	for _, d := range digests {
		groups[g.Shard(d)] = append(groups[g.Shard(d)], d)
	}
	return groups
}
