package store

import (
	"cmp"
	"context"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/protocol"
)

// Sink is where shards are read to. Take gets the bits of one, which it may change
// but must not keep, or else its damage. It is called from several goroutines.
type Sink interface {
	Take(shard int, bits []byte, v protocol.ShardVersion, damage error)
}

// Read reads the listed shards into sink.
func (s Shards) Read(ctx context.Context, shards []int, sink Sink, progress *pipe.Progress) error {
	// One byte more shows a string that is too long.
	size := s.length() + 1 + pipe.RangeSlack
	return transfer(ctx, shards, size, firstTrip, func(ctx context.Context, p *pace, shards []int, buffers [][]byte) error {
		var reads [shardsPerTrip]*redis.ZeroCopyStringCmd
		whole := p.size() >= size
		if whole {
			again, err := p.trip(len(shards)*size, func() error {
				return s.filter.Client.Read(ctx, func(b *pipe.Batch) {
					for i, shard := range shards {
						reads[i] = b.ReadRange(s.key(shard), 0, buffers[i])
					}
				})
			})
			if whole = !again; err != nil {
				return err
			}
		}
		for i, shard := range shards {
			var (
				value       []byte
				damage, err error
			)
			if whole {
				value = reads[i].Bytes()
			} else if value, damage, err = s.readInParts(ctx, p, shard, buffers[i]); err != nil {
				return err
			}
			v, wrong := s.checkValue(shard, value)
			sink.Take(shard, buffers[i][headerBytes:s.length()], v, cmp.Or(wrong, damage))
			progress.Add(s.ShardBytes())
		}
		return nil
	})
}

// readInParts is for a link too slow for a whole shard. Bits are only ever set,
// so the parts make a whole if the header is in order with each.
func (s Shards) readInParts(ctx context.Context, p *pace, shard int, buffer []byte) (value []byte, damage, err error) {
	for at, end := 0, len(buffer)-pipe.RangeSlack; ; {
		var (
			part   *redis.ZeroCopyStringCmd
			header *redis.StringCmd
		)
		n := min(p.size(), end-at)
		again, err := p.trip(n, func() error {
			return s.filter.Client.Read(ctx, func(b *pipe.Batch) {
				part, header = b.ReadRange(s.key(shard), int64(at), buffer[at:at+n+pipe.RangeSlack]), s.queueHeader(ctx, b, shard)
			})
		})
		if err != nil {
			return nil, nil, err
		} else if again {
			continue
		}
		damage = cmp.Or(damage, s.checkHeader(shard, []byte(header.Val()), s.length()))
		if at += part.Val(); part.Val() < n || at == end {
			return buffer[:at], damage, nil
		}
	}
}

func (s Shards) queueHeader(ctx context.Context, b *pipe.Batch, shard int) *redis.StringCmd {
	return b.GetRange(ctx, s.key(shard), 0, headerBytes-1)
}

func (s Shards) queueBitCount(ctx context.Context, b *pipe.Batch, shard int) *redis.IntCmd {
	return b.BitCount(ctx, s.key(shard), &redis.BitCount{Start: headerBytes, End: -1})
}

// Versions returns those of the listed shards, without reading their bits. A damaged one has none.
func (s Shards) Versions(ctx context.Context, shards []int) ([]protocol.ShardVersion, error) {
	headers, counts := make([]*redis.StringCmd, len(shards)), make([]*redis.IntCmd, len(shards))
	err := inTrips(ctx, s.filter.Client.Read, len(shards), func(b *pipe.Batch, i int) {
		counts[i], headers[i] = s.queueBitCount(ctx, b, shards[i]), s.queueHeader(ctx, b, shards[i])
	})
	if err != nil {
		return nil, err
	}
	versions := make([]protocol.ShardVersion, len(shards))
	for i, shard := range shards {
		if header := []byte(headers[i].Val()); s.checkHeader(shard, header, s.length()) == nil {
			versions[i], _ = s.checkCount(shard, header, uint32(counts[i].Val()))
		}
	}
	return versions, nil
}

// keyCount is the set bits of the shards that stand for a layer's fill.
type keyCount struct {
	Shards
	counts, lengths []*redis.IntCmd
}

func (s Shards) queueCount(ctx context.Context, b *pipe.Batch) keyCount {
	c := keyCount{Shards: s}
	for shard := range layer.CountedShards(s.Geometry) {
		c.counts, c.lengths = append(c.counts, s.queueBitCount(ctx, b, shard)), append(c.lengths, b.StrLen(ctx, s.filter.shardKey(s.ID, shard)))
	}
	return c
}

// whole is false if a shard is missing or short, which BITCOUNT takes for zeros.
func (c keyCount) whole() bool {
	return !slices.ContainsFunc(c.lengths, func(length *redis.IntCmd) bool { return length.Val() <= int64(c.ShardBytes()) })
}

func (c keyCount) keys() float64 { return layer.KeysAt(c.Geometry, sumCounts(c.counts)) }

func sumCounts(counts []*redis.IntCmd) (sum int64) {
	for _, count := range counts {
		sum += count.Val()
	}
	return sum
}

// EstimateKeys estimates the keys in the shards.
func (s Shards) EstimateKeys(ctx context.Context) (float64, error) {
	countBits := func(first, end int) (int64, error) {
		counts := make([]*redis.IntCmd, end-first)
		err := inTrips(ctx, s.filter.Client.Read, len(counts), func(b *pipe.Batch, i int) { counts[i] = s.queueBitCount(ctx, b, first+i) })
		if err != nil {
			return 0, err
		}
		return sumCounts(counts), nil
	}
	setBits, err := countBits(0, layer.CountedShards(s.Geometry))
	if err != nil {
		return 0, err
	}
	return layer.EstimateKeys(s.Geometry, setBits, countBits)
}
