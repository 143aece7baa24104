// Package layer is the filter without key types: sizing, the atomic bits, and
// the list of layers that grows and forgets. It knows nothing of Redis.
package layer

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// Limits of a filter's parameters.
const (
	MaxBytes    = 1 << 40
	MaxCapacity = 1 << 48
	MaxLayers   = 255
	MinRate     = 1e-18
	MinWindow   = 10 * time.Millisecond
	MaxWindow   = 10 * 366 * 24 * time.Hour
)

// DefaultSeed is a constant so that filters built separately can be merged.
const DefaultSeed = 0x626c6f6f6d73796e // "bloomsyn"

// Request is the parameters of a new filter.
type Request struct {
	Algorithm probe.Algorithm
	Integers  bool
	Seed      uint64
	Capacity  uint64
	Rate      float64
	MaxBytes  uint64 // 0 for no limit
	Fixed     bool
	Window    time.Duration // 0 for none
}

// Spec is the stored parameters of a filter.
type Spec struct {
	probe.Hasher
	Capacity uint64         `json:"capacity"`
	Rate     float64        `json:"rate"`
	MaxBytes uint64         `json:"maxBytes,omitempty"`
	Fixed    bool           `json:"fixed,omitempty"`
	Window   time.Duration  `json:"window,omitempty"`
	Base     probe.Geometry `json:"base"` // stored, so that a better model cannot change it
}

// Shape describes one layer.
type Shape struct {
	probe.Geometry
	Capacity uint64 `json:"capacity"`
	Step     uint8  `json:"step,omitempty"`  // growths since the first layer of its period
	Until    int64  `json:"until,omitempty"` // end of its period, in Unix ms; 0 without a window
}

func (r Request) spec() (Spec, error) {
	s := Spec{Capacity: r.Capacity, Rate: r.Rate, MaxBytes: r.MaxBytes, Fixed: r.Fixed, Window: r.Window}
	s.Seed = r.Seed
	switch {
	case r.Capacity == 0:
		return s, fault.New(fault.ErrInvalid, "capacity must be at least 1")
	case r.Capacity > MaxCapacity:
		return s, fault.New(fault.ErrTooLarge, "capacity %d is past the limit of 2^48", r.Capacity)
	case r.MaxBytes > MaxBytes:
		return s, fault.New(fault.ErrTooLarge, "%d bytes is past the limit of 1 TiB", r.MaxBytes)
	case r.Window != 0 && (r.Window < MinWindow || r.Window > MaxWindow):
		return s, fault.New(fault.ErrInvalid, "window %v is not between %v and ten years", r.Window, MinWindow)
	}
	return s, nil
}

// ForRate sizes a filter for r.Rate.
func (r Request) ForRate() (Spec, error) {
	s, err := r.spec()
	if err != nil {
		return s, err
	}
	if !(r.Rate >= MinRate && r.Rate < 1) {
		return s, fault.New(fault.ErrInvalid, "rate %v must be below 1 and at least %v (1%% is 0.01)", r.Rate, MinRate)
	}
	var ok bool
	if s.Base, ok = findGeometryForRate(s.periodCapacity(), s.budget(0), maxSizeOverhead); !ok || s.BaseBytes() > MaxBytes {
		return s, fault.New(fault.ErrTooLarge, "%d keys at rate %v need more than the limit of 1 TiB", r.Capacity, r.Rate)
	}
	if s.MaxBytes != 0 && s.BaseBytes() > s.MaxBytes {
		return s, fault.New(fault.ErrTooLarge, "%d keys at rate %v need %d bytes, and the ceiling is %d", r.Capacity, r.Rate, s.BaseBytes(), s.MaxBytes)
	}
	s.Hash = s.selectHash(r.Algorithm, r.Integers)
	return s, nil
}

// ForBytes finds the best rate within r.MaxBytes, for a filter that never grows.
func (r Request) ForBytes() (Spec, error) {
	r.Fixed = true
	s, err := r.spec()
	if err != nil {
		return s, err
	}
	if least := probe.LineBytes * s.livePeriods(); r.MaxBytes < least {
		return s, fault.New(fault.ErrInvalid, "the size must be at least %d bytes, not %d", least, r.MaxBytes)
	}
	s.Base, s.Rate = findGeometryForBytes(s.periodCapacity(), r.MaxBytes/s.livePeriods())
	s.Rate = max(MinRate, min(1, s.Rate*float64(s.livePeriods())))
	s.Hash = s.selectHash(r.Algorithm, r.Integers)
	return s, nil
}

// selectHash keeps the collisions of whole digests under 1% of the rate, even after 1,000× growth.
func (s Spec) selectHash(algorithm probe.Algorithm, integers bool) probe.Hash {
	keys := float64(s.Capacity)
	if !s.Fixed {
		keys = 1000 * max(keys, 1e6)
	}
	return probe.SelectHash(algorithm, integers, keys, s.Rate/100)
}

// Resize returns s for another capacity and rate, with the same digests.
func (s Spec) Resize(capacity uint64, rate float64) (Spec, error) {
	if capacity == s.Capacity && rate == s.Rate {
		return s, nil
	}
	resized, err := Request{Capacity: capacity, Rate: rate, MaxBytes: s.MaxBytes, Fixed: s.Fixed, Window: s.Window}.ForRate()
	resized.Hasher = s.Hasher
	return resized, err
}

// HasEnoughDigests reports whether the collisions of whole digests stay under 5% of the rate at capacity.
func (s Spec) HasEnoughDigests() bool { return s.Hash.CollisionRate(float64(s.Capacity)) <= s.Rate/20 }

// Rehash returns s with the hasher that a new filter of its size would get.
func (s Spec) Rehash(algorithm probe.Algorithm, seed uint64) Spec {
	s.Seed, s.Hash = seed, s.selectHash(algorithm, s.Hash.Integers)
	return s
}

// BaseBytes is the size of the filter before it grows.
func (s Spec) BaseBytes() uint64 { return s.Base.Bytes() * s.livePeriods() }

// budgetRatio is each grown layer's budget as a share of the one before.
const budgetRatio = 0.72

// budget is the false positive rate that a layer may have. The first layer
// leaves 1-targetBudgetShare of the rate unused, and the shares of all later ones sum to less.
func (s Spec) budget(step uint8) float64 {
	rate := s.Rate / float64(s.livePeriods())
	if step == 0 {
		return rate
	}
	return rate * 0.03 * math.Pow(budgetRatio, float64(step-1))
}

// FirstShape returns the layer that a filter, or a period of its window, starts with.
func (s Spec) FirstShape(now time.Time) Shape {
	return Shape{Geometry: s.Base, Capacity: s.periodCapacity(), Until: s.periodEnd(now)}
}

// NextShape returns the layer to append when the last of shapes is full, or false
// if the filter may not grow.
func (s Spec) NextShape(shapes []Shape) (Shape, bool) {
	top := shapes[len(shapes)-1]
	room := cmp.Or(s.MaxBytes, MaxBytes) / s.livePeriods()
	for _, shape := range shapes {
		if shape.Until == top.Until {
			room -= min(room, shape.Bytes())
		}
	}
	// Few layers keep lookups fast; for large ones, memory matters more.
	factor := uint64(2)
	if top.Bytes() < 1<<20 {
		factor = 4
	}
	// The top layer's capacity is tiny while it is reserved for a merge.
	next := Shape{Capacity: max(1024, factor*max(top.Capacity, s.periodCapacity()/2)), Step: top.Step + 1, Until: top.Until}
	var ok bool
	next.Geometry, ok = findGeometryForRate(next.Capacity, s.budget(next.Step), maxSizeOverhead)
	if !ok || s.Fixed || len(shapes) >= MaxLayers-int(s.livePeriods()) || next.Step == 0 {
		return next, false
	}
	if next.Bytes() > room {
		// The last layer takes all later keys, and a small one would soon saturate.
		if room < top.Bytes() {
			return next, false
		}
		next.Geometry = splitIntoShards(next.Geometry, room/probe.LineBytes)
		next.Capacity = findCapacity(next.Geometry, next.Capacity, s.budget(next.Step))
	}
	return next, true
}

// RebuildShape returns the first layer of target, limited to the budget of a layer that
// follows top. A rebuild's live adds go there while the old layers still count.
func (s Spec) RebuildShape(top Shape, target Spec) Shape {
	shape := Shape{Geometry: target.Base, Capacity: target.Capacity, Step: top.Step + 1}
	shape.Capacity = findCapacity(shape.Geometry, shape.Capacity, s.budget(shape.Step))
	return shape
}

// Limit is the number of keys at which the layer is full.
func (s Shape) Limit() float64 { return float64(s.Capacity) + capacityMargin(s.Geometry, s.Capacity) }

// FullBits is the number of set bits at which the layer is full.
func (s Shape) FullBits() int64 {
	return int64(float64(setBitsAt(s.Geometry, s.Limit())) / countedShare(s.Geometry))
}

// FreeKeys is how many more keys a layer that holds keys can take, or 0 if it is
// so nearly full that the filter should grow.
func (s Shape) FreeKeys(keys float64) int {
	room := s.Limit() - keys
	if room < capacityMargin(s.Geometry, s.Capacity)/8 {
		return 0
	}
	return int(min(math.Ceil(room), math.MaxInt32))
}

// CanAccept reports whether a layer that holds keys keeps its rate with more of them.
func (s Shape) CanAccept(keys, more float64) bool {
	return more <= max(0, s.Limit()-keys)+capacityMargin(s.Geometry, s.Capacity)/2
}

// Compare orders layers oldest first.
func (s Shape) Compare(other Shape) int {
	return cmp.Or(cmp.Compare(s.Until, other.Until), cmp.Compare(s.Step, other.Step))
}

// CheckKeys returns an error unless the filter holds the given kind of key.
func (s Spec) CheckKeys(integers bool) error {
	switch stored := s.Hash.Integers; {
	case stored && !integers:
		return fault.New(fault.ErrMismatch, "the filter holds integer keys, not strings or bytes")
	case integers && !stored:
		return fault.New(fault.ErrMismatch, "the filter holds string or byte keys, not integers")
	}
	return nil
}

// CheckMerge returns an error unless other's layers can be merged into s's.
func (s Spec) CheckMerge(other Spec) error {
	if err := s.CheckKeys(other.Hash.Integers); err != nil {
		return err
	}
	switch {
	case s.Seed != other.Seed:
		return fault.New(fault.ErrMismatch, "the seeds differ")
	case s.Window != other.Window:
		return fault.New(fault.ErrMismatch, "one has a window of %v, the other of %v", s.Window, other.Window)
	case s.Base != other.Base:
		return fault.New(fault.ErrMismatch, "one is sized for %d keys at rate %.3g, the other for %d at %.3g", s.Capacity, s.Rate, other.Capacity, other.Rate)
	case s.Hash != other.Hash:
		return fault.New(fault.ErrMismatch, "one has the hash %s, the other %s", s.Hash.Name(), other.Hash.Name())
	}
	return nil
}

// Validate checks a stored filter's description before anything is built on it.
func (s Spec) Validate(shapes []Shape) error {
	isValidSize := func(g probe.Geometry, capacity uint64) bool {
		return g.Valid() && g.Bytes() <= MaxBytes && capacity > 0 && capacity <= MaxCapacity
	}
	newError := func(format string, args ...any) error { return fault.New(fault.ErrCorrupt, "invalid "+format, args...) }
	switch {
	case !isValidSize(s.Base, s.Capacity) || s.MaxBytes > MaxBytes:
		return newError("size: capacity %d, geometry %+v, limit of %d bytes", s.Capacity, s.Base, s.MaxBytes)
	case !(s.Rate >= MinRate && s.Rate <= 1):
		return newError("rate %g", s.Rate)
	case s.Window != 0 && (s.Window < MinWindow || s.Window > MaxWindow):
		return newError("window %v", s.Window)
	case len(shapes) == 0 || len(shapes) > MaxLayers:
		return newError("layer count %d", len(shapes))
	case !slices.IsSortedFunc(shapes, Shape.Compare):
		return newError("order of layers")
	case s.Window != 0 && s.Base.Bytes() > TotalBytes(shapes): // a new period must not allocate far more than was stored
		return newError("base size: %d bytes, but the layers have %d", s.Base.Bytes(), TotalBytes(shapes))
	}
	for i, shape := range shapes {
		if !isValidSize(shape.Geometry, shape.Capacity) || shape.Until < 0 || shape.Until >= 1<<52 || (shape.Until == 0) != (s.Window == 0) {
			return newError("layer %d: %+v", i, shape)
		}
	}
	return nil
}

// TotalBytes is the size of all shapes.
func TotalBytes(shapes []Shape) (bytes uint64) {
	for _, shape := range shapes {
		bytes += shape.Bytes()
	}
	return bytes
}
