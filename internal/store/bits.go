package store

import (
	"context"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
)

// Reading and writing the bits of single keys in the shards.

// bitsPerScript keeps a script to about a millisecond.
const bitsPerScript = 1024

// byShard returns the indexes of digests in each shard that has any.
func (s Shards) byShard(digests []probe.Digest) map[int][]int {
	groups := map[int][]int{}
	for i, d := range digests {
		shard := s.Shard(d)
		groups[shard] = append(groups[shard], i)
	}
	return groups
}

func pick(digests []probe.Digest, indexes []int) []probe.Digest {
	picked := make([]probe.Digest, len(indexes))
	for i, index := range indexes {
		picked[i] = digests[index]
	}
	return picked
}

// dense reports whether so many keys are better served by moving a whole shard.
// For each kilobyte that this sends, it saves Redis about 25 µs.
func (s Shards) dense(keys int) bool {
	return keys > 8 && keys*s.KeyBits()*protocol.BytesPerSetBit >= s.ShardBytes()
}

// setBits sets the bits of each listed shard's digests, which may be none, and raises its marks to m.
func (s Shards) setBits(ctx context.Context, shards []int, digestsOf func(shard int) []probe.Digest, m Marks) error {
	results := make([]*redis.Cmd, len(shards))
	err := inTrips(ctx, s.filter.Client.Run, len(shards), func(b *pipe.Batch, i int) {
		args := []any{s.header(shards[i], s.Needed()), s.header(shards[i], m), s.length()}
		var offsets []uint32
		for _, d := range digestsOf(shards[i]) {
			offsets = s.AppendOffsets(offsets, d)
		}
		for _, offset := range offsets {
			args = append(args, 8*headerBytes+offset^7) // Redis counts the bits of a byte from the top
		}
		results[i] = b.Script(setScript, []string{s.key(shards[i])}, args...)
	})
	for i := 0; i < len(shards) && err == nil; i++ {
		err = s.checkReply(shards[i], results[i])
	}
	return err
}

// Set sets the bits of digests, and raises every shard's marks to m.
func (s Shards) Set(ctx context.Context, digests []probe.Digest, m Marks, to Destination) error {
	groups := s.byShard(digests)
	digestsOf := func(shard int) []probe.Digest { return pick(digests, groups[shard]) }
	var sparse, whole []int
	for shard := range int(s.Shards) {
		// Marks must rise in the same command as all the bits that they stand for.
		if keyCount := len(groups[shard]); s.dense(keyCount) || keyCount*s.KeyBits() > bitsPerScript {
			whole = append(whole, shard)
		} else {
			sparse = append(sparse, shard)
		}
	}
	to.firstTrip = largestTrip / 2 // bit by bit, the keys would make larger trips than that
	err := s.sendImages(ctx, whole, func(shard int, bits []byte) {
		clear(bits)
		layer.SetInImage(s.Geometry, bits, digestsOf(shard))
	}, m, to, s.orImage(ctx, to, false))
	if err != nil {
		return err
	}
	return s.setBits(ctx, sparse, digestsOf, m)
}

// Lookup is the reads that answer digests in one layer. An exchange makes them.
type Lookup struct {
	Shards
	digests []probe.Digest
	reads   []shardRead
}

type shardRead struct {
	shard   int
	indexes []int
	value   *redis.StringCmd   // the header, or all of the shard
	lines   []*redis.StringCmd // unless value has them
}

// Lookup prepares one.
func (s Shards) Lookup(digests []probe.Digest) *Lookup { return &Lookup{Shards: s, digests: digests} }

func (l *Lookup) queue(ctx context.Context, b *pipe.Batch) {
	l.reads = nil
	for shard, indexes := range l.byShard(l.digests) {
		l.reads = append(l.reads, shardRead{shard: shard, indexes: indexes})
	}
	slices.SortFunc(l.reads, func(a, b shardRead) int { return a.shard - b.shard })
	for i := range l.reads {
		r := &l.reads[i]
		key := l.key(r.shard)
		if l.dense(len(r.indexes)) {
			r.value = b.GetRange(ctx, key, 0, int64(l.length()))
			continue
		}
		for _, index := range r.indexes {
			for p := range int(l.Probes) {
				start := int64(l.lineStart(l.Locate(l.digests[index], p)))
				r.lines = append(r.lines, b.GetRange(ctx, key, start, start+probe.LineBytes-1))
			}
		}
		r.value = l.queueHeader(ctx, b, r.shard)
	}
}

// Answer sets found[i] for each digest that the layer has.
func (l *Lookup) Answer(found []bool) error {
	for _, r := range l.reads {
		value, _ := r.value.Bytes() // another type reads as missing
		var err error
		if r.lines != nil && len(value) == headerBytes {
			err = l.checkHeader(r.shard, value, l.length())
		} else {
			_, err = l.checkValue(r.shard, value)
		}
		if err != nil {
			return err
		}
		for i, index := range r.indexes {
			has := true
			for p := range int(l.Probes) {
				location := l.Locate(l.digests[index], p)
				var line []byte
				if r.lines == nil {
					line = value[l.lineStart(location):]
				} else if line, _ = r.lines[i*int(l.Probes)+p].Bytes(); len(line) < probe.LineBytes {
					return l.damage(r.shard, "has the wrong length")
				}
				has = has && location.IsSetIn(line)
			}
			found[index] = found[index] || has
		}
	}
	return nil
}

func (s Shards) lineStart(location probe.Location) int {
	return headerBytes + int(location.Line%uint64(s.ShardLines))*probe.LineBytes
}
