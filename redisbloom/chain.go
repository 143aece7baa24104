package redisbloom

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/words"
)

// The first reply of BF.SCANDUMP is a header and then a linkHeader for each
// link, packed and little-endian.
type header struct {
	Items     uint64
	Links     uint32
	Options   uint32
	Expansion uint32
}

type linkHeader struct {
	Bytes, Bits, Items uint64
	Error, BitsPerItem float64
	Hashes             uint32
	Capacity           uint64
	Log2Bits           uint8 // 0 unless the size was rounded to a power of two
}

const (
	option64BitHash  = 4
	optionNonScaling = 8
	knownOptions     = 15

	maxBytes  = 1 << 40
	maxHashes = 2048 // a float64 rate cannot ask for more than 1,075
)

// link is one of the filters that RedisBloom chains as it grows.
type link struct {
	linkHeader
	modulus uint64
	bits    words.Array
}

// chain is a whole filter.
type chain struct {
	header
	links []link
}

func parseHeader(data []byte) (*chain, error) {
	// Dragonfly's header is a version and a growth factor.
	if len(data) == 12 && binary.LittleEndian.Uint32(data) == 1 {
		return nil, fmt.Errorf("%w: the dump is Dragonfly's, whose filters have another layout and hash", ErrNoModule)
	}
	c := new(chain)
	n, err := binary.Decode(data, binary.LittleEndian, &c.header)
	if err != nil || c.Links == 0 || uint64(len(data)-n) != uint64(c.Links)*uint64(binary.Size(linkHeader{})) {
		return nil, fault.New(fault.ErrCorrupt, "the dump's header has the wrong length")
	}
	if c.Options&^knownOptions != 0 {
		return nil, fault.New(fault.ErrVersion, "the filter has options %#x, of which this release knows only %#x", c.Options, knownOptions)
	}
	if c.Options&option64BitHash == 0 {
		return nil, fault.New(fault.ErrVersion, "the filter uses the 32-bit hash of early RedisBloom versions; only 64-bit filters can be read")
	}
	headers := make([]linkHeader, c.Links)
	if _, err := binary.Decode(data[n:], binary.LittleEndian, headers); err != nil {
		return nil, fault.New(fault.ErrCorrupt, "the dump's header: %w", err)
	}
	var items uint64
	for _, h := range headers {
		l := link{linkHeader: h, modulus: h.Bits}
		if h.Log2Bits > 0 {
			l.modulus = 1 << h.Log2Bits
		}
		if h.Bytes > maxBytes || l.modulus == 0 || l.modulus > 8*h.Bytes || h.Bits > 8*h.Bytes || h.Bits+64 <= 8*h.Bytes || h.Hashes == 0 || h.Hashes > maxHashes {
			return nil, fault.New(fault.ErrCorrupt, "the dump's header describes an impossible link")
		}
		c.links, items = append(c.links, l), items+h.Items
	}
	if items != c.Items {
		return nil, fault.New(fault.ErrCorrupt, "the dump's header does not add up")
	}
	return c, nil
}

// follows reports whether c can be earlier with more keys added.
func (c *chain) follows(earlier *chain) bool {
	return len(c.links) >= len(earlier.links) && slices.EqualFunc(c.links[:len(earlier.links)], earlier.links, func(now, then link) bool {
		return now.Items >= then.Items && now.Bytes == then.Bytes && now.modulus == then.modulus && now.Hashes == then.Hashes
	})
}

func (c *chain) bytes() (n uint64) {
	for i := range c.links {
		n += c.links[i].Bytes
	}
	return n
}

func (c *chain) test(d digest) bool {
	for i := len(c.links) - 1; i >= 0; i-- {
		if c.links[i].test(d) {
			return true
		}
	}
	return false
}

func (l *link) test(d digest) bool {
	for range l.Hashes {
		if x := d.a % l.modulus; l.bits[x/64].Load()>>(x%64)&1 == 0 {
			return false
		}
		d.a += d.b
	}
	return true
}

func (l *link) add(d digest) {
	for range l.Hashes {
		x := d.a % l.modulus
		l.bits[x/64].Or(1 << (x % 64))
		d.a += d.b
	}
}
