package store

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/words"
)

// A shard's header is its identity and then its marks; see docs/formats.md.
const (
	headerBytes = 64
	shardMagic  = "\x89BSHARD1"

	throughAt, mergedAt, countAt, rewriteAt = 32, 40, 48, 52
)

// Marks say what a shard is known to hold.
type Marks struct {
	Through, Merged protocol.Stamp

	count   uint32 // it has at least this many set bits
	rewrite uint32 // see protocol.ShardVersion
}

// Shards is those of one layer.
type Shards struct {
	filter *Filter
	protocol.Layer
	// fingerprint covers what decides a key's bits, so that a state altered
	// there no longer fits its shards.
	fingerprint uint32
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Shards returns those of l.
func (f *Filter) Shards(h probe.Hasher, l protocol.Layer) Shards {
	le := binary.LittleEndian
	description := append(le.AppendUint64(make([]byte, 0, 17), h.Seed), byte(h.Hash.ID()))
	description = append(le.AppendUint16(le.AppendUint32(description, l.Shards), l.ShardLines), l.Probes, l.Bits)
	return Shards{f, l, crc32.Checksum(description, castagnoli)}
}

func (s Shards) key(shard int) string { return s.filter.shardKey(s.ID, shard) }

// length is that of a shard's Redis string.
func (s Shards) length() int { return headerBytes + s.ShardBytes() }

// Needed is the marks that readers require.
func (s Shards) Needed() Marks { return Marks{Through: s.Through, Merged: s.Merged} }

func (s Shards) header(shard int, m Marks) []byte {
	le := binary.LittleEndian
	h := append(append(make([]byte, 0, headerBytes), shardMagic...), s.ID...)
	h = le.AppendUint32(le.AppendUint32(h, uint32(shard)), s.fingerprint)
	h = le.AppendUint64(le.AppendUint64(h, uint64(m.Through)), uint64(m.Merged))
	return le.AppendUint32(le.AppendUint32(h, m.count), m.rewrite)[:headerBytes]
}

func (s Shards) damage(shard int, what string) error {
	return fault.New(fault.ErrCorrupt, "%q: key %s %s", s.filter.Name, s.key(shard), what)
}

// checkHeader returns an error unless header, of a string of the given length,
// is this shard's and reaches the needed marks.
func (s Shards) checkHeader(shard int, header []byte, length int) error {
	stamp := func(at int) protocol.Stamp { return protocol.Stamp(binary.LittleEndian.Uint64(header[at:])) }
	switch {
	case length == 0 || len(header) == 0:
		return s.damage(shard, "is missing or is not a string")
	case length != s.length() || len(header) < headerBytes:
		return s.damage(shard, "has the wrong length")
	case !bytes.Equal(header[:throughAt], s.header(shard, Marks{})[:throughAt]):
		return s.damage(shard, "has the wrong header")
	case stamp(throughAt) < s.Through, stamp(mergedAt) < s.Merged:
		return s.damage(shard, "has lost writes")
	}
	return nil
}

// checkValue is checkHeader for a whole string, whose bits it also counts.
func (s Shards) checkValue(shard int, value []byte) (protocol.ShardVersion, error) {
	if err := s.checkHeader(shard, value, len(value)); err != nil {
		return protocol.ShardVersion{}, err
	}
	return s.checkCount(shard, value, uint32(words.CountBytes(value[headerBytes:])))
}

func (s Shards) checkCount(shard int, header []byte, setBits uint32) (protocol.ShardVersion, error) {
	if setBits < binary.LittleEndian.Uint32(header[countAt:]) {
		return protocol.ShardVersion{}, s.damage(shard, "has lost bits")
	}
	return protocol.ShardVersion{Known: true, SetBits: setBits, Rewrite: binary.LittleEndian.Uint32(header[rewriteAt:])}, nil
}
