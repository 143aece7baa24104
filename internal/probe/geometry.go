package probe

import (
	"encoding/binary"
	"math/bits"
)

const (
	// LineBytes is the size of a Line: one cache line.
	LineBytes = 64
	// LineBits is the number of bits in a Line.
	LineBits = 8 * LineBytes
	// MaxShardLines keeps a shard and its header in one 256 KiB allocation of Redis.
	MaxShardLines = 4094
	// MaxProbes bounds the lines that one key touches.
	MaxProbes = 16
)

// Geometry maps a digest to bit offsets.
type Geometry struct {
	Shards     uint32 `json:"shards"`
	ShardLines uint16 `json:"shardLines"`
	Probes     uint8  `json:"probes"` // lines per key, all in one shard
	Bits       uint8  `json:"bits"`   // bits per line: 1, 2, 4 or 8
}

// Valid reports whether the kernels can work with g.
func (g Geometry) Valid() bool {
	return g.Shards > 0 && g.ShardLines > 0 && g.ShardLines <= MaxShardLines &&
		g.Probes > 0 && g.Probes <= MaxProbes && g.Bits <= 8 && bits.OnesCount8(g.Bits) == 1
}

// Lines is the number of lines in all shards.
func (g Geometry) Lines() uint64 { return uint64(g.Shards) * uint64(g.ShardLines) }

// Bytes is the size of all shards.
func (g Geometry) Bytes() uint64 { return g.Lines() * LineBytes }

// ShardBytes is the size of one shard.
func (g Geometry) ShardBytes() int { return int(g.ShardLines) * LineBytes }

// KeyBits is the number of bits that one key sets.
func (g Geometry) KeyBits() int { return int(g.Probes) * int(g.Bits) }

// Shard returns the shard that holds all of d's bits. It is monotonic in d.Lo.
func (g Geometry) Shard(d Digest) int { return int(scale(d.Lo, uint64(g.Shards))) }

// scale maps x evenly onto [0, n).
func scale(x, n uint64) uint64 {
	hi, _ := bits.Mul64(x, n)
	return hi
}

// Location is one line of a key and the bits that it has there.
type Location struct {
	Line    uint64 // counted from the start of the first shard
	pattern pattern
}

// Locate returns the Location of probe i, for i in [0, g.Probes).
func (g Geometry) Locate(d Digest, i int) Location {
	if i == 0 {
		return Location{scale(d.Lo, g.Lines()), newPattern(d.Hi, g.Bits)}
	}
	// Without the mix, keys that collide in two lines would collide in all, and
	// small filters would exceed low rates.
	x := mix(d.Lo + uint64(i)*d.Hi)
	lines := uint64(g.ShardLines)
	return Location{uint64(g.Shard(d))*lines + scale(x*goldenRatio, lines), newPattern(x, g.Bits)}
}

// Pattern has one byte for each word of the line: the index of the key's bit
// in that word, or 64 and above where it has none.
func (s Location) Pattern() uint64 { return uint64(s.pattern) }

// IsSetIn reports whether the Location's bits are set in line, 64 little-endian bytes.
func (s Location) IsSetIn(line []byte) bool {
	for w := range 8 {
		if s.pattern.mask(w)&^binary.LittleEndian.Uint64(line[8*w:]) != 0 {
			return false
		}
	}
	return true
}

// SetIn sets the Location's bits in line, and returns the number that were clear.
func (s Location) SetIn(line []byte) (newBits int) {
	for w := range 8 {
		word, mask := binary.LittleEndian.Uint64(line[8*w:]), s.pattern.mask(w)
		newBits += bits.OnesCount64(mask &^ word)
		binary.LittleEndian.PutUint64(line[8*w:], word|mask)
	}
	return newBits
}

// AppendOffsets appends the offsets of d's bits from the start of its shard.
func (g Geometry) AppendOffsets(offsets []uint32, d Digest) []uint32 {
	for i := range int(g.Probes) {
		s := g.Locate(d, i)
		line := uint32(s.Line%uint64(g.ShardLines)) * LineBits
		for w := range 8 {
			if m := s.pattern.mask(w); m != 0 {
				offsets = append(offsets, line+uint32(64*w+bits.TrailingZeros64(m)))
			}
		}
	}
	return offsets
}

// A pattern has one byte for each word of a line: the index of the key's bit
// in that word, or 64 and above where the key has none. Shifting 1 by such a
// byte gives the word's mask, in Go and in AVX2 alike.
type pattern uint64

const (
	positionBits = 0x3f3f3f3f3f3f3f3f
	unusedWords  = 0x4040404040404040
)

func newPattern(x uint64, lineBits uint8) pattern {
	p := pattern(x & positionBits)
	if lineBits < 8 {
		p |= unusedWordPatterns[lineBits&7][x>>6&3|x>>12&12]
	}
	return p
}

func (p pattern) mask(word int) uint64 { return 1 << uint8(p>>(8*word)) }

// unusedWordPatterns[n][choice] leaves one word in use in each of n equal parts of a line.
var unusedWordPatterns = func() (table [8][16]pattern) {
	for _, parts := range []int{1, 2, 4} {
		words := 8 / parts
		for choice := range 16 {
			skip, digits := pattern(unusedWords), choice
			for part := range parts {
				skip &^= 0xff << (8 * (part*words + digits%words))
				digits /= words
			}
			table[parts][choice] = skip
		}
	}
	return table
}()
