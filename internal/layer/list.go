package layer

import (
	"math"
	"slices"
	"time"

	"github.com/bloomsync/bloomsync/internal/probe"
)

// Layer is bits and their description.
type Layer struct {
	Shape
	Data *Bits
}

// New allocates an empty layer.
func New(shape Shape) (Layer, error) {
	data, err := NewBits(shape.Geometry)
	return Layer{shape, data}, err
}

// Clone copies the layer's bits.
func (l Layer) Clone() (Layer, error) {
	clone, err := New(l.Shape)
	if err == nil {
		clone.Data.words.CopyFrom(l.Data.words)
		clone.Data.Recount()
	}
	return clone, err
}

// List is the layers of a filter at one moment. Only their bits ever change.
type List struct {
	probe.View // first, so that a Stack can find the List from it

	top       *Bits
	limitBits int64 // the count in top that triggers growth
	// rewritesPresentKeys makes AddIfNew write a key that it finds, because its bits may be about to expire.
	rewritesPresentKeys bool

	Spec   Spec
	Layers []Layer // oldest first; the last takes new keys
}

// NewList takes ownership of layers and sorts them. An empty list holds no key.
func NewList(spec Spec, layers []Layer) *List {
	slices.SortStableFunc(layers, func(a, b Layer) int { return a.Compare(b.Shape) })
	l := &List{Spec: spec, Layers: layers, rewritesPresentKeys: spec.Window != 0}
	l.Hasher = spec.Hasher
	for _, layer := range slices.Backward(layers) {
		l.Tables = append(l.Tables, layer.Data.table)
	}
	if len(layers) > 0 {
		top := l.Top()
		l.top, l.limitBits = top.Data, setBitsAt(top.Geometry, top.Limit())
	}
	l.Prepare(nil)
	return l
}

// Top is the layer that takes new keys.
func (l *List) Top() Layer { return l.Layers[len(l.Layers)-1] }

// Shapes describes the layers.
func (l *List) Shapes() []Shape { return ShapesOf(l.Layers) }

// ShapesOf describes layers.
func ShapesOf(layers []Layer) []Shape {
	shapes := make([]Shape, len(layers))
	for i, layer := range layers {
		shapes[i] = layer.Shape
	}
	return shapes
}

// Clone copies the bits of all layers.
func (l *List) Clone() (*List, error) {
	layers := make([]Layer, len(l.Layers))
	for i, layer := range l.Layers {
		var err error
		if layers[i], err = layer.Clone(); err != nil {
			return nil, err
		}
	}
	return NewList(l.Spec, layers), nil
}

// cannotGrow is the limit of a top layer that has to take all further keys.
const cannotGrow = math.MaxInt64

// Stats is converted to bloomsync.Stats, which documents it.
type Stats struct {
	Bytes             uint64
	Layers            int
	Capacity          uint64
	EstimatedKeys     uint64
	Fill              float64
	FalsePositiveRate float64
	TargetRate        float64
	Window            time.Duration
	Full              bool
	Fixed             bool
	LowerCase         bool
	Hash              string
}

// Stats reads a sample of each layer; see [EstimateKeys].
func (l *List) Stats() Stats {
	keys, rates := make([]float64, len(l.Layers)), make([]float64, len(l.Layers))
	for i, layer := range l.Layers {
		keys[i] = layer.Data.estimateKeys()
		rates[i] = layer.Data.estimateRate(keys[i])
	}
	stats := l.Spec.stats(l.Shapes(), keys, rates)
	stats.Full = stats.Full || l.limitBits == cannotGrow
	return stats
}

// ModelStats describes layers of which only the numbers of keys are known.
func (s Spec) ModelStats(shapes []Shape, keys []float64) Stats {
	rates := make([]float64, len(shapes))
	for i, shape := range shapes {
		rates[i], _ = modelRate(shape.Geometry, keys[i])
	}
	return s.stats(shapes, keys, rates)
}

func (s Spec) stats(shapes []Shape, keys, rates []float64) Stats {
	stats := Stats{Bytes: TotalBytes(shapes), Layers: len(shapes), Capacity: s.Capacity, TargetRate: s.Rate, Window: s.Window, Fixed: s.Fixed, LowerCase: s.LowerCase(), Hash: s.Hash.Name()}
	var allKeys, rate float64
	for i, shape := range shapes {
		allKeys += keys[i]
		rate += rates[i] * (1 - rate)
		bytes := float64(shape.Bytes())
		stats.Fill -= math.Expm1(-keys[i]*float64(shape.KeyBits())/(8*bytes)) * bytes / float64(stats.Bytes)
	}
	stats.EstimatedKeys = uint64(math.Round(allKeys))
	stats.FalsePositiveRate = rate + s.Hash.CollisionRate(allKeys)*(1-rate)
	if top := len(shapes) - 1; top >= 0 && shapes[top].FreeKeys(keys[top]) == 0 {
		_, grows := s.NextShape(shapes)
		stats.Full = !grows
	}
	return stats
}
