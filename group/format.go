package group

import (
	"bytes"
	"encoding/binary"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/words"
)

// maxMemberBytes bounds a member's filter, which Test reads whole.
const maxMemberBytes = 8 << 20

const version = 1

var magic = [4]byte{0x89, 'B', 'S', 'G'}

// A member's string is a header, then each layer's descriptor and bits.
type header struct {
	Magic   [4]byte
	Version uint8
	Hash    probe.HashID
	Rate    float64
	_       uint8
	Layers  uint8
}

const descriptorBytes = 16

type descriptor struct {
	Geometry probe.Geometry
	Capacity uint32
	Room     int32 // the bits that may still be set before the layer is full
}

// member is a decoded string.
type member struct {
	spec   layer.Spec
	shapes []layer.Shape
	bits   [][]byte
}

func decode(value []byte, integers bool) (m member, err error) {
	var h header
	n, err := binary.Decode(value, binary.LittleEndian, &h)
	if err != nil || h.Magic != magic {
		return m, fault.New(fault.ErrCorrupt, "it does not hold a member's filter")
	}
	if h.Version != version {
		return m, fault.New(fault.ErrVersion, "it has version %d, and this release reads version %d", h.Version, version)
	}
	for value = value[n:]; len(m.shapes) < int(h.Layers); {
		var d descriptor
		if n, err = binary.Decode(value, binary.LittleEndian, &d); err != nil || d.Geometry.Bytes() > uint64(len(value)-n) {
			return m, fault.New(fault.ErrCorrupt, "it is cut short")
		}
		end := n + int(d.Geometry.Bytes())
		m.shapes = append(m.shapes, layer.Shape{Geometry: d.Geometry, Capacity: uint64(d.Capacity), Step: uint8(len(m.shapes))})
		m.bits, value = append(m.bits, value[n:end]), value[end:]
	}
	if len(value) > 0 || len(m.shapes) == 0 {
		return m, fault.New(fault.ErrCorrupt, "it has the wrong length")
	}
	hash, err := h.Hash.Hash()
	if err != nil {
		return m, err
	}
	m.spec = layer.Spec{Seed: layer.DefaultSeed, Hash: hash, Capacity: m.shapes[0].Capacity, Rate: h.Rate, Base: m.shapes[0].Geometry}
	if err := m.spec.Validate(m.shapes); err != nil {
		return m, err
	}
	return m, m.spec.CheckKeys(integers)
}

func (m member) list() (*layer.List, error) {
	layers := make([]layer.Layer, len(m.shapes))
	for i, shape := range m.shapes {
		bits, err := words.Read(bytes.NewReader(m.bits[i]), shape.Bytes())
		if err != nil {
			return nil, err
		}
		layers[i] = layer.Layer{Shape: shape, Data: layer.BitsFromWords(bits, shape.Geometry)}
	}
	return layer.NewList(m.spec, layers), nil
}

// plan is every layer that a member's filter has or may come to have. The
// script is sent a key's place in each, so it needs no second round trip to
// learn how far the filter has grown, and no hashing of its own.
type plan struct {
	hasher              probe.Hasher
	shapes              []layer.Shape
	header, descriptors []byte
}

func planFrom(spec layer.Spec, shapes []layer.Shape) plan {
	spec.MaxBytes = maxMemberBytes
	for next, grows := spec.NextShape(shapes); grows; next, grows = spec.NextShape(shapes) {
		shapes = append(shapes, next)
	}
	descriptors := make([]descriptor, len(shapes))
	for i, shape := range shapes {
		descriptors[i] = descriptor{shape.Geometry, uint32(shape.Capacity), int32(shape.FullBits())}
	}
	p := plan{hasher: spec.Hasher, shapes: shapes}
	// Values of fixed size always encode.
	p.header, _ = binary.Append(nil, binary.LittleEndian, header{Magic: magic, Version: version, Hash: spec.Hash.ID(), Rate: spec.Rate})
	p.descriptors, _ = binary.Append(nil, binary.LittleEndian, descriptors)
	return p
}

// spots returns, for each layer, the line and pattern of every probe of digests.
func (p plan) spots(digests []probe.Digest) (perLayer []any) {
	for _, shape := range p.shapes {
		packed := make([]byte, 0, 12*int(shape.Probes)*len(digests))
		for _, d := range digests {
			for i := range int(shape.Probes) {
				spot := shape.Locate(d, i)
				packed = binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint32(packed, uint32(spot.Line)), spot.Pattern())
			}
		}
		perLayer = append(perLayer, packed)
	}
	return perLayer
}
