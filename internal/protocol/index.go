package protocol

import (
	"math/bits"
	"slices"

	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/seats"
)

// index answers lookups for the queue. Its tables cannot forget, so a full one
// is replaced: a tray's digests move to older in one batch, and older is made
// anew from what is still queued.
type index struct {
	ofTrays   []*layer.Bits
	older     *layer.Bits
	olderRoom int

	rate   float64
	shapes map[int]probe.Geometry // by capacity
}

// transientRate is for tables beside the layers, which leave over 3% of the rate unused.
func transientRate(filterRate float64) float64 { return max(layer.MinRate, min(filterRate/100, 1e-3)) }

func transientBits(keys int, filterRate float64) *layer.Bits {
	return mustAllocate(layer.TransientGeometry(uint64(keys), transientRate(filterRate)))
}

func mustAllocate(g probe.Geometry) *layer.Bits {
	table, err := layer.NewBits(g)
	if err != nil {
		panic(err) // out of memory for less than the digests themselves take
	}
	return table
}

func (x *index) useRate(filterRate float64) {
	if rate := transientRate(filterRate); rate != x.rate {
		x.rate, x.shapes = rate, map[int]probe.Geometry{}
	}
}

func (x *index) newTable(keys int, rate float64) *layer.Bits {
	if x.shapes[keys].Shards == 0 {
		x.shapes[keys] = layer.TransientGeometry(uint64(keys), rate)
	}
	return mustAllocate(x.shapes[keys])
}

func (x *index) empty() bool { return x.older == nil && len(x.ofTrays) == 0 }

// openTable returns a table for a tray.
func (x *index) openTable() *layer.Bits {
	table := x.newTable(trayKeys, max(layer.MinRate, x.rate/seats.Count))
	x.ofTrays = append(x.ofTrays, table)
	return table
}

// add reports whether older had room for digests.
func (x *index) add(digests []probe.Digest) bool {
	if x.olderRoom < len(digests) {
		return false
	}
	x.olderRoom -= len(digests)
	x.older.Add(digests)
	return true
}

// retire drops a tray's table, if older has room for its digests.
func (x *index) retire(table *layer.Bits, digests []probe.Digest) bool {
	if !x.add(digests) {
		return false
	}
	x.ofTrays = slices.DeleteFunc(x.ofTrays, func(other *layer.Bits) bool { return other == table })
	return true
}

// reset forgets all but queued.
func (x *index) reset(queued []probe.Digest) {
	x.ofTrays, x.older, x.olderRoom = nil, nil, 0
	if len(queued) > 0 {
		x.olderRoom = max(2*trayKeys, 1<<bits.Len(uint(3*len(queued))))
		x.older = x.newTable(x.olderRoom, x.rate)
		x.add(queued)
	}
}

func (x *index) appendTables(tables []probe.Table) []probe.Table {
	for _, table := range x.ofTrays {
		tables = append(tables, table.Table())
	}
	if x.older != nil {
		tables = append(tables, x.older.Table())
	}
	return tables
}
