package group

import (
	"context"
	_ "embed"
	"encoding/binary"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// A script takes about 6 µs to add a key, and 3 ns to replace a byte. So a large
// batch reads the member, adds its keys here, and puts the result in its place.

//go:embed swap.lua
var swapSource string

var swapScript = pipe.Script(swapSource)

const (
	// leastSwapKeys pay for the second round trip.
	leastSwapKeys   = 64
	swapBytesPerKey = 1024
	// mostSwapBytes keeps the script to a few milliseconds.
	mostSwapBytes = 1 << 20
)

// swap reports whether it has added keys. If not it has changed nothing: the member
// is too large or not in order, or another writer has come between.
func (g *Group[K]) swap(ctx context.Context, key string, keys []K, added []bool) (done bool, err error) {
	var read *redis.StringCmd
	limit := min(mostSwapBytes, len(keys)*swapBytesPerKey)
	if len(keys) < leastSwapKeys || g.spec.BaseBytes() >= uint64(limit) {
		return false, nil
	}
	if err := g.client.Read(ctx, func(b *pipe.Batch) { read = b.GetRange(ctx, key, 0, int64(limit)) }); err != nil {
		return false, err
	}
	before, p := read.Val(), g.plan
	d := draft{value: []byte(before)}
	if before != "" {
		m, err := decode(d.value, g.keys.Integer())
		if err != nil { // or cut short by the limit
			return false, nil //nolint:nilerr // adding key by key will tell what is wrong
		}
		if m.spec.Hasher != p.hasher || m.spec.Rate != g.spec.Rate || !slices.Equal(m.shapes, p.shapes[:min(len(m.shapes), len(p.shapes))]) {
			p = planFrom(m.spec, m.shapes)
		}
		d.findLayers(p, len(m.shapes))
	}
	isNew := make([]bool, len(keys))
	for i, digest := range p.hasher.Append(nil, probe.KeysOf(g.keys, keys)) {
		if isNew[i] = !d.has(digest); isNew[i] && !d.add(p, digest) || len(d.value) > 4*mostSwapBytes {
			return false, nil
		}
	}
	var swapped *redis.Cmd
	err = g.client.Run(ctx, func(b *pipe.Batch) {
		queue := b.Script
		if added != nil {
			queue = b.ScriptOnce
		}
		swapped = queue(swapScript, []string{key}, before, d.value, g.ttl.Milliseconds())
	})
	if err != nil {
		return false, err
	}
	if done, _ = swapped.Bool(); done { // the only other failure is of the key's type
		copy(added, isNew)
	}
	return done, nil
}

// draft is a member's string while keys are added to it. It must come out as add.lua's does.
type draft struct {
	value  []byte
	layers []draftLayer
}

type draftLayer struct {
	probe.Geometry
	bits int // where they start in value
}

func (d *draft) findLayers(p plan, n int) {
	d.layers = d.layers[:0]
	at := len(p.header)
	for _, shape := range p.shapes[:n] {
		d.layers = append(d.layers, draftLayer{shape.Geometry, at + descriptorBytes})
		at += descriptorBytes + int(shape.Bytes())
	}
}

func (d *draft) line(l draftLayer, spot probe.Location) []byte {
	return d.value[l.bits+int(spot.Line)*probe.LineBytes:]
}

func (d *draft) has(digest probe.Digest) bool {
	return slices.ContainsFunc(d.layers, func(l draftLayer) bool {
		for i := range int(l.Probes) {
			if spot := l.Locate(digest, i); !spot.IsSetIn(d.line(l, spot)) {
				return false
			}
		}
		return true
	})
}

// room is the last field of the top layer's descriptor.
func (d *draft) room() []byte { return d.value[d.layers[len(d.layers)-1].bits-4:] }

// add returns false if the member is full.
func (d *draft) add(p plan, digest probe.Digest) bool {
	le := binary.LittleEndian
	if n := len(d.layers); n == 0 || int32(le.Uint32(d.room())) <= 0 {
		if n == len(p.shapes) {
			return false
		} else if n == 0 {
			d.value = slices.Clone(p.header)
		}
		d.value = slices.Concat(d.value, p.descriptors[n*descriptorBytes:][:descriptorBytes], make([]byte, p.shapes[n].Bytes()))
		d.value[len(p.header)-1] = byte(n + 1)
		d.findLayers(p, n+1)
	}
	top, fresh := d.layers[len(d.layers)-1], 0
	for i := range int(top.Probes) {
		spot := top.Locate(digest, i)
		fresh += spot.SetIn(d.line(top, spot))
	}
	le.PutUint32(d.room(), le.Uint32(d.room())-uint32(fresh))
	return true
}
