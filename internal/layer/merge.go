package layer

import (
	"cmp"
	"math"
	"slices"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/words"
)

// maxMergedRateFactor is how far a merge may raise the false positive rate.
const maxMergedRateFactor = 2

// Sample is a layer's shape and the words of its counted shards.
type Sample struct {
	Shape
	Words words.Array
	// Closed is set for a layer that must not receive keys.
	Closed bool
}

// contents is what a layer holds.
type contents struct {
	until      int64
	keys, rate float64
}

// measureUnion returns the contents of s after an OR with other, which may be s.
func (s Sample) measureUnion(other Sample) contents {
	return contents{s.Until, KeysAt(s.Geometry, s.Words.CountUnion(other.Words)), measureRate(s.Geometry, s.Words, other.Words)}
}

// Add sets the bits of those digests that lie in the sample.
func (s Sample) Add(digests []probe.Digest) {
	var offsets []uint32
	shardWords := s.ShardBytes() / 8
	for _, d := range digests {
		if start := s.Shard(d) * shardWords; start < len(s.Words) {
			offsets = s.AppendOffsets(offsets[:0], d)
			for _, offset := range offsets {
				s.Words[start+int(offset/64)].Or(1 << (offset % 64))
			}
		}
	}
}

// Samples returns the samples of layers. They share the layers' memory.
func Samples(layers []Layer) []Sample {
	samples := make([]Sample, len(layers))
	for i, l := range layers {
		samples[i] = Sample{Shape: l.Shape, Words: l.Data.words[:CountedShards(l.Geometry)*l.ShardBytes()/8]}
	}
	return samples
}

// MergePlan says what a merge does with each incoming layer.
type MergePlan struct {
	// Targets has, for each incoming layer, its index in Shapes. An index past the
	// existing layers appends it; any other is the layer to OR it into.
	Targets []int
	// Shapes is the existing layers and then the appended ones, with their capacities after the merge.
	Shapes []Shape
	// AddedKeys is the number of keys that each of Shapes gains.
	AddedKeys []float64

	merged []contents // of each of Shapes
}

// PlanMerge ORs an incoming layer into an existing one if the union keeps the
// rate, and otherwise appends it. A filter that may not grow always ORs.
func (s Spec) PlanMerge(existing, incoming []Sample) (MergePlan, error) {
	p := MergePlan{AddedKeys: make([]float64, len(existing))}
	for _, sample := range existing {
		p.Shapes, p.merged = append(p.Shapes, sample.Shape), append(p.merged, sample.measureUnion(sample))
	}
	ofExisting, ofIncoming := slices.Clone(p.merged), make([]contents, len(incoming))
	newKeys := map[int64]float64{} // by period
	for i, in := range incoming {
		ofIncoming[i] = in.measureUnion(in)
		best, found := p.findTarget(existing, in, ofIncoming[i].keys)
		newKeys[in.Until] += best.addedKeys
		switch canAppend := s.canAppend(p.Shapes, in.Shape); {
		case found && (best.keepsRate || !canAppend):
			p.Targets = append(p.Targets, best.index)
			p.merged[best.index], p.AddedKeys[best.index] = best.union, best.addedKeys
			if shape := &p.Shapes[best.index]; shape.Step == in.Step {
				shape.Capacity = max(shape.Capacity, in.Capacity)
			}
		case !canAppend && in.Step > 0:
			return p, fault.New(fault.ErrMismatch, "one filter has grown past the size limit of the other (Fixed or MaxBytes)")
		default:
			p.Targets = append(p.Targets, len(p.Shapes))
			p.Shapes, p.merged, p.AddedKeys = append(p.Shapes, in.Shape), append(p.merged, ofIncoming[i]), append(p.AddedKeys, ofIncoming[i].keys)
		}
	}
	if len(p.Shapes) > MaxLayers {
		return p, fault.New(fault.ErrTooLarge, "the merge would have %d layers, and the limit is %d", len(p.Shapes), MaxLayers)
	}
	if s.Fixed {
		return p, nil
	}
	// Each period of a window has its own share of the rate.
	for _, in := range incoming {
		before, after := sumPeriod(ofExisting, in.Until), sumPeriod(p.merged, in.Until)
		allowedRate := max(before.rate, maxMergedRateFactor*s.budget(0))
		if s.MaxBytes != 0 { // at its ceiling a filter exceeds the rate without any merge
			allowedRate = max(allowedRate, sumPeriod(ofIncoming, in.Until).rate)
		}
		if after.rate > allowedRate {
			return p, s.newMergeError(after.rate, before.keys+newKeys[in.Until])
		}
	}
	s.limitTopCapacity(&p)
	return p, nil
}

func (s Spec) canAppend(shapes []Shape, added Shape) bool {
	return !s.Fixed && TotalBytes(shapes)+added.Bytes() <= cmp.Or(s.MaxBytes, MaxBytes)
}

type mergeTarget struct {
	index     int
	union     contents
	addedKeys float64
	keepsRate bool
}

// findTarget prefers a layer that keeps the rate, and then the one that already
// has most of in's keys, so that a repeated merge finds its earlier copy.
func (p *MergePlan) findTarget(existing []Sample, in Sample, inKeys float64) (best mergeTarget, found bool) {
	best.addedKeys = inKeys
	for i, sample := range existing {
		if sample.Closed || sample.Geometry != in.Geometry || sample.Until != in.Until || slices.Contains(p.Targets, i) {
			continue
		}
		union, keys := sample.measureUnion(in), p.merged[i].keys
		t := mergeTarget{i, union, union.keys - keys, union.keys <= max(sample.Limit(), in.Limit(), keys, inKeys)}
		// On a tie the emptier layer wins: a few keys can all lie outside the sample.
		isCloser := cmp.Or(cmp.Compare(t.addedKeys, best.addedKeys), cmp.Compare(union.keys, best.union.keys)) < 0
		if !found || t.keepsRate && !best.keepsRate || t.keepsRate == best.keepsRate && isCloser {
			best, found = t, true
		}
	}
	return best, found
}

// sumPeriod adds up the layers whose period ends at until.
func sumPeriod(layers []contents, until int64) (sum contents) {
	for _, l := range layers {
		if l.until == until {
			sum.keys, sum.rate = sum.keys+l.keys, sum.rate+l.rate*(1-sum.rate)
		}
	}
	return sum
}

func (s Spec) newMergeError(periodRate, periodKeys float64) error {
	neededCapacity := math.Ceil(periodKeys * float64(s.Capacity) / float64(s.periodCapacity()))
	return fault.New(fault.ErrTooLarge, "the merge would give a false positive rate of %.3g, over twice the target of %.3g; the filters need a capacity of about %.0f, and have %d",
		min(1, periodRate*float64(s.livePeriods())), s.Rate, neededCapacity, s.Capacity)
}

// limitTopCapacity makes the filter grow before later Adds take it past the merged rate limit.
func (s Spec) limitTopCapacity(p *MergePlan) {
	top := 0
	for i, shape := range p.Shapes {
		if shape.Compare(p.Shapes[top]) >= 0 {
			top = i
		}
	}
	shape := &p.Shapes[top]
	otherRate := sumPeriod(slices.Delete(slices.Clone(p.merged), top, top+1), shape.Until).rate
	budget := maxMergedRateFactor*s.budget(0) - otherRate - s.budget(shape.Step+1)/(1-budgetRatio)
	if budget < s.budget(shape.Step) {
		shape.Capacity = findCapacity(shape.Geometry, shape.Capacity, budget)
	}
}

// Union adds the keys of other, a snapshot. If it fails, no key is added. s must have started.
func (s Stack) Union(other *List) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.snapshotLocked()
	if err := l.Spec.CheckMerge(other.Spec); err != nil {
		return err
	}
	// Concurrent Adds must not use the room that the plan counts on.
	var reservedBits int64
	for _, in := range other.Layers {
		if in.Geometry == l.top.geometry {
			reservedBits = max(reservedBits, in.Data.table.Count())
		}
	}
	l.top.reserved.Add(reservedBits)
	defer l.releaseCapacity(reservedBits)

	plan, err := l.Spec.PlanMerge(Samples(l.Layers), Samples(other.Layers))
	if err != nil {
		return err
	}
	layers := slices.Clone(l.Layers)
	for i, in := range other.Layers {
		if plan.Targets[i] >= len(l.Layers) {
			clone, err := in.Clone()
			if err != nil {
				return err
			}
			layers = append(layers, clone)
		}
	}
	for i, in := range other.Layers {
		if target := plan.Targets[i]; target < len(l.Layers) {
			layers[target].Data.Or(in.Data)
		}
	}
	for i := range layers {
		layers[i].Capacity = plan.Shapes[i].Capacity
	}
	return s.publish(l.Spec, layers)
}

// Intersect clears the bits that other lacks. Both must have started.
func (s Stack) Intersect(other Stack) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.list()
	// A write that has already chosen l began before other is read below. Any later one waits.
	s.latest.Store(&l.withWritesBlocked().View)
	defer func() { s.store(l) }()
	otherList := other.list()
	if err := l.Spec.CheckMerge(otherList.Spec); err != nil {
		return err
	}
	// A key that lies in different layers of the two would be lost.
	if len(l.Layers) > 1 || len(otherList.Layers) > 1 || l.Spec.Window != 0 || l.Top().Geometry != otherList.Top().Geometry {
		return fault.New(fault.ErrMismatch, "only filters that have one layer and no window can be intersected")
	}
	l.top.table.And(&otherList.Top().Data.table)
	l = NewList(l.Spec, slices.Clone(l.Layers)) // a filter that was full may have room again
	return nil
}

// withWritesBlocked returns a list that reads l's bits, and whose writers wait for the stack's mutex.
func (l *List) withWritesBlocked() *List {
	blocked := NewList(l.Spec, slices.Clone(l.Layers))
	blocked.top = &Bits{geometry: l.top.geometry, table: l.top.table.SealedView()}
	blocked.Tables[0], blocked.rewritesPresentKeys = blocked.top.table, true
	blocked.Prepare(&l.View)
	return blocked
}
