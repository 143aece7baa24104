package protocol

import (
	"cmp"
	"slices"
	"sync"

	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// ShardVersion tells whether a shard has changed. Its bits are only ever set, so
// it has not if their number is the same and nobody has rewritten it.
type ShardVersion struct {
	Known    bool
	SetBits  uint32
	Rewrite  uint32 // a random number that a repair leaves in its header
	revision Stamp  // of the layer, when the shard was last looked at
	read     bool
}

// LayerFetch takes in the shards of one layer. Its methods may be called from
// several goroutines, for different shards.
type LayerFetch struct {
	Layer
	held    *held
	private bool // no lookup reads the memory yet

	// When the memory is that of an earlier copy, the fetch finds what Redis lacks.
	logged func() map[int][]probe.Digest

	mu      sync.Mutex
	lacking []int
	damage  damage
}

func (c *localCopy) startFetch(h *held) *LayerFetch {
	h.fetching = true
	if into := cmp.Or(h.previous, h); into.loaded { // even a fetch that fails leaves some of the revision's keys
		into.newest = max(into.newest, h.Revision)
	}
	f := &LayerFetch{Layer: h.Layer, held: h, private: !h.loaded && h.previous == nil}
	if entries, hasher := h.waiting, c.meta.Spec.Hasher; h.previous != nil {
		f.logged = sync.OnceValue(func() map[int][]probe.Digest {
			var digests []probe.Digest
			for _, e := range entries {
				digests = hasher.Unpack(digests, e.Digests)
			}
			return groupByShard(f.Geometry, digests)
		})
	}
	return f
}

// Wanted returns the shards that have not been looked at for this revision, and
// those of them whose version is known. A fetch that has failed keeps its progress.
func (f *LayerFetch) Wanted() (shards, known []int) {
	for shard, v := range f.held.versions {
		if !v.read || v.revision != f.Revision {
			if shards = append(shards, shard); v.Known {
				known = append(known, shard)
			}
		}
	}
	return shards, known
}

// Skip spares the reading of a shard if v is the version that was last read.
func (f *LayerFetch) Skip(shard int, v ShardVersion) {
	if old := &f.held.versions[shard]; v.Known && old.SetBits == v.SetBits && old.Rewrite == v.Rewrite {
		old.read, old.revision = true, f.Revision
	}
}

// Write runs read, which calls Take.
func (f *LayerFetch) Write(read func()) { f.held.bits.Edit(read) }

// Take gets the bits of a shard, which it may change but does not keep, or else its damage.
func (f *LayerFetch) Take(shard int, image []byte, v ShardVersion, damaged error) {
	words, lacking := f.held.bits.Shard(shard), false
	switch {
	case damaged != nil:
	case f.private:
		words.Decode(image)
	case words.OrBytes(image) && f.logged != nil:
		layer.SetInImage(f.Geometry, image, f.logged()[shard])
		lacking = words.Exceeds(image)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if lacking {
		f.lacking = append(f.lacking, shard)
	}
	if damaged != nil {
		f.damage.shards, f.damage.err = append(f.damage.shards, shard), damaged
		return
	}
	v.read, v.revision = true, f.Revision
	f.held.versions[shard] = v
}

func union(a, b []int) []int {
	all := slices.Concat(a, b)
	slices.Sort(all)
	return slices.Compact(all)
}

// endFetch takes the result of f. finished says that it has looked at every shard.
func (c *localCopy) endFetch(f *LayerFetch, finished bool, nextExchange uint64, now Moment) {
	h := f.held
	if h.fetching = false; c.layer(h.ID) != h {
		return
	}
	if len(f.lacking) > 0 {
		h.lacking = union(h.lacking, f.lacking)
	}
	if f.damage.err != nil {
		h.damage = damage{shards: union(nil, f.damage.shards), err: f.damage.err, exchange: nextExchange}
	} else if finished && !h.current() {
		h.damage = damage{}
	}
	if finished && (f.damage.err == nil || c.fillIn(h, f)) {
		c.markLoaded(h, f.Layer)
	}
	c.takeWaiting(h, now)
}

// fillIn reports whether h can do without its damaged shards. It takes their bits
// from an earlier copy of the layer, if that has them all.
func (c *localCopy) fillIn(h *held, f *LayerFetch) bool {
	if f.Born < c.settled.Cutoff && f.newestSaved() < c.settled.Cutoff {
		return true // all that they held was removed
	}
	if h.logged && f.Revision == 0 {
		// The log has all their keys. They were read only to compare them with the memory that h reuses.
		h.lacking = union(h.lacking, h.damage.shards)
		return true
	}
	i := slices.IndexFunc(c.former, func(old *held) bool { return old.canRewrite(f.Layer, &c.journal) })
	if i < 0 {
		return false
	}
	image := make([]byte, h.ShardBytes())
	h.bits.Edit(func() {
		for _, shard := range h.damage.shards {
			c.former[i].bits.Shard(shard).Encode(image)
			h.bits.Shard(shard).OrBytes(image)
		}
	})
	// They may have keys from a lost tail, which other replicas must come to read.
	h.lacking, h.newest = union(h.lacking, h.damage.shards), max(h.newest, c.former[i].newestKey())
	return true
}

// markLoaded records that h has all that the shards of l must have.
func (c *localCopy) markLoaded(h *held, l Layer) {
	if !h.loaded {
		h.newest = max(h.newest, l.newestSaved())
	}
	if old := h.previous; old != nil && h.lacking != nil {
		h.newest = max(h.newest, old.newestKey())
	}
	h.loaded, h.revision, h.newest, h.previous = true, l.Revision, max(h.newest, l.Revision), nil
	if c.owesKeys() {
		c.unsettled = true // another replica may have put them back
	}
}

func (c *localCopy) takeWaiting(h *held, now Moment) {
	if h.loaded && !h.fetching {
		waiting := h.waiting
		h.waiting = nil
		for _, e := range waiting {
			c.take(e, nil, now.Local)
		}
		h.noteMarks()
	}
}

// useUpload spares the fetch of bits that this process has just committed.
func (c *localCopy) useUpload(u Upload, now Moment) {
	h := c.layer(u.ID)
	switch {
	case h == nil || h.fetching || h.Revision != u.Revision || h.current():
		return
	case u.New && !h.logged: // a checkpoint has added to it since
		return
	case u.New:
		h.bits, h.previous = u.Data, nil
	case !h.loaded || h.revision != u.Over:
		return
	case h.bits == u.Data:
		if h.lacking = slices.DeleteFunc(slices.Clone(h.lacking), func(shard int) bool { return slices.Contains(u.Shards, shard) }); len(h.lacking) == 0 {
			h.lacking = nil
		}
	case len(u.Shards) < int(h.Shards): // Redis may lack the bits of the others
		return
	default:
		h.bits.Or(u.Data)
	}
	h.damage = damage{}
	c.markLoaded(h, h.Layer)
	c.takeWaiting(h, now)
}
