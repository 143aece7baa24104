package bloomsync

import (
	"cmp"
	"iter"
	"time"
	"unsafe"

	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// Filter is a Bloom filter in memory. It is safe for concurrent use. A copy of
// a Filter is the same filter, as a copy of a map is; Clone makes another.
//
// The zero Filter stands for a filter that is missing, as when a JSON document
// lacks its field, so it never says "no". Every key tests true, Stats has only
// a FalsePositiveRate of 1, and Reset does nothing. Adding to it panics with
// [ErrInvalid], as writing to a nil map panics. The other methods return
// ErrInvalid, except that UnmarshalBinary and UnmarshalText make it a filter.
//
// Test never waits. Add is lock-free but during an Intersect, and for two moments
// in the life of each layer: when two writers first meet in it, and when it is full.
type Filter[K Key] struct {
	stack layer.Stack
	keys  probe.KeyType
}

// New returns a filter for capacity keys whose false positive rate is at most
// rate. Past capacity it grows and keeps the rate, at a cost in speed and memory.
func New[K Key](capacity uint64, rate float64, opts ...FilterOption) (*Filter[K], error) {
	return newFilter[K](forKeys[K](request(capacity, rate, opts)).ForRate())
}

// NewSized returns the filter with the lowest false positive rate for capacity
// keys that fits in maxBytes. It never grows.
func NewSized[K Key](capacity, maxBytes uint64, opts ...FilterOption) (*Filter[K], error) {
	return newFilter[K](forKeys[K](sizedRequest(capacity, maxBytes, opts)).ForBytes())
}

func newFilter[K Key](spec layer.Spec, err error) (*Filter[K], error) {
	if err != nil {
		return nil, err
	}
	return filterOf[K](layer.NewList(spec, nil), nil)
}

// filterOf takes over layers whose kind of key is known to be K's.
func filterOf[K Key](list *layer.List, err error) (*Filter[K], error) {
	if err != nil {
		return nil, err
	}
	f := &Filter[K]{keys: probe.TypeFor[K]()}
	if err := f.stack.Start(list); err != nil {
		return nil, err
	}
	return f, nil
}

// checkStarted returns ErrInvalid for a nil or zero Filter.
func (f *Filter[K]) checkStarted() error {
	if f == nil || f.stack.List() == nil {
		return layer.ErrNotStarted
	}
	return nil
}

// layers returns f's layers for copying.
func (f *Filter[K]) layers() (*layer.List, error) {
	if err := f.checkStarted(); err != nil {
		return nil, err
	}
	return f.stack.Snapshot(), nil
}

// Add makes every later Test of key return true.
func (f *Filter[K]) Add(key K) {
	runInlined(func() (_ struct{}) {
		var count int64
		l := f.stack.ListForWrite()
		if bytes, isBytes := asBytes(f.keys, &key); isBytes {
			count = probe.AddBytes(&l.View, bytes)
		} else {
			count = probe.AddInteger(&l.View, asInteger(f.keys, &key))
		}
		if !f.stack.IsWriteComplete(l, count) {
			key := key // taking the address of the original would keep it out of registers
			f.stack.FinishAdd(l, l.Digest(f.keys, unsafe.Pointer(&key)), count)
		}
		return
	})
}

// Test reports whether key may have been added. False is certain.
func (f *Filter[K]) Test(key K) bool {
	return runInlined(func() bool {
		if f.stack.Current == nil {
			return true
		}
		if bytes, isBytes := asBytes(f.keys, &key); isBytes {
			return probe.TestBytes(f.stack.Current.Load(), bytes)
		}
		return probe.TestInteger(f.stack.Current.Load(), asInteger(f.keys, &key))
	})
}

// AddIfNew adds key and reports whether it was absent. Of goroutines that race
// on a new key exactly one gets true; for a false positive none does.
func (f *Filter[K]) AddIfNew(key K) bool { return f.stack.ClaimKey(f.keys, unsafe.Pointer(&key)) }

// AddBatch adds all keys, several times faster than Add.
func (f *Filter[K]) AddBatch(keys []K) { f.stack.AddKeys(probe.KeysOf(f.keys, keys)) }

// AddAll is AddBatch for the keys of an iterator, such as maps.Keys(m). It takes
// them a few hundred at a time, and the iterator may reuse its buffer.
func (f *Filter[K]) AddAll(keys iter.Seq[K]) {
	if f.keys.IsSlice() { // hashing a key at once costs less than copying it
		l, digests := f.stack.ListForWrite(), make([]probe.Digest, 0, probe.Chunk)
		for key := range keys {
			if digests = append(digests, l.Digest(f.keys, unsafe.Pointer(&key))); len(digests) == probe.Chunk {
				f.stack.Add(digests)
				digests = digests[:0]
			}
		}
		f.stack.Add(digests)
		return
	}
	_ = probe.InBatches(keys, probe.Chunk, func(batch []K) error { // it has no error of its own
		f.AddBatch(batch)
		return nil
	})
}

// TestBatch sets found[i] to Test(keys[i]). It panics if found is shorter than keys.
func (f *Filter[K]) TestBatch(keys []K, found []bool) {
	f.stack.TestKeys(probe.KeysOf(f.keys, keys), probe.SliceResults(len(keys), found))
}

// AddIfNewBatch sets added[i] to AddIfNew(keys[i]), in order. It panics if
// added is shorter than keys.
func (f *Filter[K]) AddIfNewBatch(keys []K, added []bool) {
	f.stack.ClaimKeys(probe.KeysOf(f.keys, keys), probe.SliceResults(len(keys), added))
}

// Union adds all of other's keys to f. Both must have been made with the same
// capacity, rate, hash, seed and window, or the error is [ErrMismatch].
//
// Keys that do not fit in f's layers become another layer, which can double the
// rate. Past that, the error is [ErrTooLarge] and names the capacity needed, and
// f is unchanged. A [Fixed] filter takes any number of keys, and its rate rises.
// A nil or zero Filter on either side is [ErrInvalid].
func (f *Filter[K]) Union(other *Filter[K]) error {
	list, err := other.layers()
	if err := cmp.Or(f.checkStarted(), err); err != nil {
		return err
	}
	return f.stack.Union(list)
}

// Intersect keeps the keys that other has too. Keys of only one filter stay
// present at most as often as they are false positives of the other. It needs
// what Union needs, and also that each filter has one layer and no window.
// Writes to f wait until it returns.
func (f *Filter[K]) Intersect(other *Filter[K]) error {
	if err := cmp.Or(f.checkStarted(), other.checkStarted()); err != nil {
		return err
	}
	return f.stack.Intersect(other.stack)
}

// Clone returns an independent copy with every key added before the call. It
// fails only when memory is short, or f is nil or zero.
func (f *Filter[K]) Clone() (*Filter[K], error) {
	list, err := f.layers()
	if err != nil {
		return nil, err
	}
	return filterOf[K](list.Clone())
}

// Reset forgets all keys and returns to the first size.
func (f *Filter[K]) Reset() { f.stack.Reset() }

// Stats describes the filter as it is now. It reads a sample of a large filter,
// which is all of it only while it has under a few thousand keys.
func (f *Filter[K]) Stats() Stats {
	if f.checkStarted() != nil {
		return unavailableStats
	}
	return Stats(f.stack.List().Stats())
}

// unavailableStats describes a filter that cannot be read, and so never says "no".
var unavailableStats = Stats{FalsePositiveRate: 1}

// Stats describes the contents of a filter.
type Stats struct {
	// Bytes is the size of the bits.
	Bytes uint64
	// Layers is 1 until the filter grows, is merged or its window moves. A lookup of an
	// absent key reads each.
	Layers int
	// Capacity is the number of keys that the filter was sized for.
	Capacity uint64
	// EstimatedKeys is within 10% of the distinct keys added, and within about 1%
	// once they are thousands and a tenth of the capacity. A key that is added
	// again after a new layer has begun counts again.
	EstimatedKeys uint64
	// Fill is the share of the bits that are set.
	Fill float64
	// FalsePositiveRate is the chance, as it is now, that an absent key tests true.
	FalsePositiveRate float64
	// TargetRate is the rate that the filter was sized for.
	TargetRate float64
	// Window is how long keys are kept, or 0 for good.
	Window time.Duration
	// Full says that the filter is past capacity and may not or cannot grow,
	// so that more keys raise the rate.
	Full bool
	// Fixed says that it never grows; see [Fixed] and [NewSized].
	Fixed bool
	// LowerCase says that the filter has the seed [LowerCaseSeed].
	LowerCase bool
	// Hash is "metro64", "metro128", "xxh3-64" or "xxh3-128", or for integer keys "splitmix64".
	Hash string
}
