package protocol

import (
	"cmp"
	"slices"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// The edits that fill a filter from a source.

// ErrWindowed refuses to fill a filter that has a window.
var ErrWindowed = fault.New(fault.ErrInvalid, "a filter with a window forgets by itself, and cannot be filled from a source")

// Resize is the size that a rebuild asks for.
type Resize struct {
	Capacity uint64  // 0 to keep it
	OrMore   bool    // a grown filter gets room for its keys and a quarter more
	Rate     float64 // 0 to keep it
	Keys     uint64  // that the filter has now

	Rehash *Rehash // nil to keep the hasher
}

// Rehash is the hasher that a rebuild asks for.
type Rehash struct {
	Algorithm probe.Algorithm
	Seed      uint64
}

// Of returns spec with the new size.
func (r Resize) Of(spec layer.Spec) (layer.Spec, error) {
	capacity, rate := cmp.Or(r.Capacity, spec.Capacity), cmp.Or(r.Rate, spec.Rate)
	if (r.OrMore || r.Capacity == 0) && !spec.Fixed && r.Keys > capacity {
		if larger, err := r.resize(spec, r.Keys+r.Keys/4, rate); err == nil {
			return larger, nil
		}
	}
	return r.resize(spec, capacity, rate)
}

func (r Resize) resize(spec layer.Spec, capacity uint64, rate float64) (layer.Spec, error) {
	target, err := spec.Resize(capacity, rate)
	if r.Rehash != nil {
		target = target.Rehash(r.Rehash.Algorithm, r.Rehash.Seed)
	}
	switch {
	case err != nil || target == spec:
	case !target.HasEnoughDigests():
		err = fault.New(fault.ErrMismatch, "the filter's 64-bit digests cannot give rate %v for %d keys; pass Rehash to Rebuild, or Replace the filter", rate, capacity)
	case target.LowerCase() != spec.LowerCase():
		err = fault.New(fault.ErrMismatch, "Rehash must pass LowerCaseSeed if, and only if, the filter has it: open handles cannot follow that change")
	}
	return target, err
}

// BeginRebuild appends the layer that takes live adds and outlives the rebuild.
func BeginRebuild(owner string, size Resize) Edit {
	return func(c *Change) error {
		base := &c.Base
		if err := base.Check(); err != nil {
			return err
		}
		if base.Spec.Window != 0 {
			return ErrWindowed
		}
		target, err := size.Of(base.Spec)
		if err != nil {
			return err
		}
		if target.Hasher != base.Spec.Hasher {
			return base.Fail(fault.ErrInterrupted, "the filter was replaced as the rebuild began")
		}
		last := base.Rebuild
		c.Next.Rebuild = Rebuild{owner, AtCommit, target.Rate, last.Tries + 1}
		// Each failure leaves a layer. Past two, the last is used again, at the
		// price of keeping keys that were added and deleted since it began.
		if last.Tries >= 2 && last.From != 0 && base.Top().Born >= last.From {
			c.Next.Layers[len(base.Layers)-1].Born = AtCommit
		} else {
			c.add(c.Next.growthSpec().RebuildShape(base.Top().Shape, target), nil, beforeAll)
		}
		return nil
	}
}

// Scan is the result of reading a source.
type Scan struct {
	*layer.List      // the keys to upload; nil if there are none
	Base        Meta // from before its grace period
	Began       time.Time
	Keys        uint64 // that the source gave

	KeysBeside map[string]float64 // for each layer that could take the first of List: its keys that List lacks
}

// A scan that gives under 1/maxShrinkFactor of the last one's keys is refused, unless those were few.
const maxShrinkFactor, minShrinkCheckKeys = 10, 1000

// CheckShrinkage refuses a scan that has most likely read the wrong data. Committed, it would refuse real rows.
func (s Scan) CheckShrinkage() error {
	if lastKeys := s.Base.Scans.Last.Keys; lastKeys >= minShrinkCheckKeys && s.Keys*maxShrinkFactor < lastKeys {
		return s.Base.Fail(fault.ErrShrunk, "it gave %d keys, and %d before; check its query and permissions, or pass AllowShrink", s.Keys, lastKeys)
	}
	return nil
}

// interrupted reports whether Redis may have lost writes since the scan began.
func (s Scan) interrupted(base *Meta) bool {
	return base.Scans.Suspected != s.Base.Scans.Suspected || base.Scans.missed(base.Server)
}

func (m *Meta) lossDuringScan() error {
	return m.Fail(fault.ErrInterrupted, "Redis may have lost writes during the scan, which has dropped no key")
}

// FinishRebuild drops the layers from before the rebuild and adds the scan.
func FinishRebuild(owner string, own Grace, scan Scan) Edit {
	return func(c *Change) error {
		if !c.Base.Exists() || c.Base.Rebuild.Owner != owner {
			return c.Base.Fail(fault.ErrInterrupted, "the filter was replaced, lost or taken over during the rebuild, which has dropped no key")
		}
		if scan.interrupted(&c.Base) {
			return c.Base.lossDuringScan()
		}
		cutoff := c.Base.nextCutoff()
		c.Next.Layers = slices.DeleteFunc(c.Next.Layers, func(l Layer) bool { return l.Born < cutoff })
		if c.Next.Cutoff, c.Next.Rebuild = cutoff, (Rebuild{}); own.Stated {
			c.Next.Scans.RecentFrom = cutoff
		}
		err := c.addScan(scan, true)
		c.Next.Scans.Built.Took = max(1, c.Next.Scans.Last.Took)
		return err
	}
}

// FinishScan completes the filter, unless it has become another or may have lost writes meanwhile.
func FinishScan(kind ScanKind, scan Scan) Edit {
	return func(c *Change) error {
		base := &c.Base
		if !base.Exists() || base.Cutoff != scan.Base.Cutoff || base.Spec != scan.Base.Spec || base.Incomplete != scan.Base.Incomplete || scan.interrupted(base) {
			return ErrUnchanged
		}
		return c.addScan(scan, kind == FirstFill)
	}
}

// addScan completes the filter. whole says that the scan has all of the source's keys, not only missing ones.
func (c *Change) addScan(scan Scan, whole bool) error {
	s, took := &c.Next.Scans, c.Now.Local.Sub(scan.Began)
	c.Next.Incomplete, s.Last, s.Failures = false, Scanned{c.Now.Stamp, took, scan.Keys}, 0
	if s.Again <= c.Now.Stamp.Add(-took) {
		s.Again = beforeAll
	}
	for i := 0; i < len(c.Next.Layers) && !whole; i++ {
		// The scan has skipped keys that are in the shards. A writer that died can have
		// left some there with no log entry, which other replicas have yet to read.
		l := &c.Next.Layers[i]
		l.Revision = max(l.Revision+1, c.Now.Stamp)
	}
	if scan.List != nil {
		c.Next.Spec = scan.Spec
		keys := c.upload(scan, whole)
		if whole {
			s.Built = Scanned{Ended: c.Now.Stamp, Keys: uint64(keys)}
		}
	}
	if s.Built.Ended == beforeAll { // it has not been built by a scan
		s.Built.Ended = c.Now.Stamp
	}
	return c.Base.Check()
}

// upload folds the first layer of the scan into a stored one, where that keeps the rate. It returns the number of keys.
func (c *Change) upload(scan Scan, whole bool) (keys float64) {
	rest, first := scan.Layers, scan.Layers[0]
	for _, l := range scan.Layers {
		keys += l.Data.Keys()
	}
	if live := c.foldTarget(scan, whole); live != nil {
		live.Shape, rest, keys = first.Shape, rest[1:], keys+scan.KeysBeside[live.ID]
		c.merge(live, first.Data, AllShards(live.Geometry), c.Now.Stamp)
	}
	for _, l := range rest {
		c.add(l.Shape, l.Data, c.Now.Stamp)
	}
	return keys
}

// foldTarget returns the layer of Next that can take the first layer of the scan, if any.
func (c *Change) foldTarget(scan Scan, whole bool) *Layer {
	first := scan.Layers[0]
	for i, live := range c.Next.Layers {
		beside, known := scan.KeysBeside[live.ID]
		fits := scan.Spec.Fixed || known && first.CanAccept(first.Data.Keys(), beside) || c.merged[merger{first.Data, live.ID}] != 0
		if fits && live.Geometry == first.Geometry && live.Born >= c.Next.nextCutoff() && (whole || live.Step == 0) {
			return &c.Next.Layers[i]
		}
	}
	return nil
}

// ReserveFor lowers the capacity of the top layer, if the scan is to be folded into it.
// Otherwise writers could fill it during the upload.
func ReserveFor(scan Scan) Edit {
	return func(c *Change) error {
		if scan.List == nil || scan.Spec.Fixed || c.Base.Check() != nil {
			return ErrUnchanged
		}
		live, first := c.foldTarget(scan, true), scan.Layers[0]
		left := uint64(max(1, float64(first.Capacity)-first.Data.Keys()))
		if live == nil || live.ID != c.Next.Top().ID || live.Step == 0 || live.Capacity <= left {
			return ErrUnchanged
		}
		live.Capacity = left
		return nil
	}
}

// ScanFailed records a failure, so that all processes wait before they try again.
// Last.Keys stays that of the last success.
func ScanFailed(began time.Time) Edit {
	return func(c *Change) error {
		c.Next.Scans.Last.Ended, c.Next.Scans.Last.Took, c.Next.Scans.Failures = c.Now.Stamp, c.Now.Local.Sub(began), c.Next.Scans.Failures+1
		return c.Base.Check()
	}
}

// ChangeHasher replaces the filter with a scan that has another hasher. The digests of keys
// that were added meanwhile cannot be converted, so the filter is incomplete until a second scan.
func ChangeHasher(scan Scan) Edit {
	return func(c *Change) error {
		base := &c.Base
		if !base.Exists() || base.Cutoff != scan.Base.Cutoff {
			return base.Fail(fault.ErrInterrupted, "the filter was replaced or lost during the rebuild, which has dropped no key")
		}
		c.startWith(scan.List, Settings{Mirror: base.Mirror}, AtCommit)
		c.Next.Deadline, c.Next.Incomplete = base.Deadline, true
		c.Recent, c.Next.Scans.RecentFrom = GapInRecent, c.Now.Stamp
		if base.Scans.HasSource {
			c.suspect(base.Scans.Suspected, true)
		}
		return nil
	}
}

// startOver replaces a filter that is damaged beyond repair, and has not changed since
// version, with an incomplete one. with is for when its own description is lost.
// It removes nothing on purpose, so replicas put back what they hold.
func startOver(version Position, with *Creation) Edit {
	return func(c *Change) error {
		switch base := &c.Base; {
		case base.Version != version || base.Vacant():
			return ErrUnchanged
		case base.Exists() && base.Spec.Window == 0:
			c.create(Creation{Settings{Mirror: base.Mirror}, base.Spec, true})
			c.Next.Deadline = base.Deadline
		case with != nil && with.Spec.Window == 0:
			c.create(*with)
		default:
			return ErrUnchanged
		}
		c.Next.Scans, c.Recent = c.Base.Scans, GapInRecent
		c.suspect(beforeAll, true)
		return nil
	}
}
