package store

import (
	"context"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/words"
)

// scratchLife is how long an image outlives a writer that dies.
const scratchLife = 30 * time.Second

// Destination is what every write of whole shards needs.
type Destination struct {
	Deadline int64 // of the filter
	Progress *pipe.Progress

	firstTrip int // its bytes, if not the usual few
}

// painter writes a shard's bits into a buffer.
type painter func(shard int, bits []byte)

func paintFrom(data *layer.Bits) painter {
	return func(shard int, bits []byte) { data.Shard(shard).Encode(bits) }
}

// sendImages paints shards, gives them headers, and lets queue send them. A
// script that queue returns is checked.
func (s Shards) sendImages(ctx context.Context, shards []int, paint painter, m Marks, to Destination, queue func(b *pipe.Batch, shard int, image []byte) *redis.Cmd) error {
	return transfer(ctx, shards, s.length(), max(firstTrip, to.firstTrip), func(ctx context.Context, p *pace, shards []int, images [][]byte) error {
		for i, shard := range shards {
			paint(shard, images[i][headerBytes:])
			marks := m
			marks.count = uint32(words.CountBytes(images[i][headerBytes:]))
			copy(images[i], s.header(shard, marks))
		}
		for n := len(shards); len(shards) > 0; n = 1 {
			var results [shardsPerTrip]*redis.Cmd
			again, err := p.trip(n*s.length(), func() error {
				return s.filter.Client.Run(ctx, func(b *pipe.Batch) {
					for i, shard := range shards[:n] {
						results[i] = queue(b, shard, images[i])
					}
				})
			})
			for i := 0; i < n && !again && err == nil; i++ {
				if results[i] != nil {
					err = s.checkReply(shards[0], results[i])
				}
				shards, images = shards[1:], images[1:]
				to.Progress.Add(s.ShardBytes())
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// checkReply returns the error that the reply of a shard's script stands for.
func (s Shards) checkReply(shard int, cmd *redis.Cmd) error {
	switch reply, err := cmd.Text(); {
	case err != nil || reply == "done":
		return err
	case reply == "noimage":
		return fault.New(fault.ErrInterrupted, "%q: Redis lost an upload before it was merged", s.filter.Name)
	default:
		return s.damage(shard, "is missing or has lost writes")
	}
}

// Create writes all shards of a new layer. With nil data they are empty.
func (s Shards) Create(ctx context.Context, data *layer.Bits, to Destination) error {
	if data == nil {
		return inTrips(ctx, s.filter.Client.Run, int(s.Shards), func(b *pipe.Batch, shard int) {
			header := s.header(shard, s.Needed())
			b.Script(createScript, []string{s.key(shard)}, header, header, s.length(), to.Deadline)
		})
	}
	return s.sendImages(ctx, protocol.AllShards(s.Geometry), paintFrom(data), s.Needed(), to, func(b *pipe.Batch, shard int, image []byte) *redis.Cmd {
		if to.Deadline == 0 {
			b.Do(ctx, "set", s.key(shard), image, "nx")
		} else {
			b.Do(ctx, "set", s.key(shard), image, "nx", "pxat", to.Deadline)
		}
		return nil
	})
}

// Merge ORs the listed shards of data, in ascending order, into shards that are
// whole, and raises the marks of all shards to m.
func (s Shards) Merge(ctx context.Context, shards []int, data *layer.Bits, m Marks, to Destination) error {
	if err := s.sendImages(ctx, shards, paintFrom(data), m, to, s.orImage(ctx, to, false)); err != nil {
		return err
	}
	return s.setBits(ctx, slices.DeleteFunc(protocol.AllShards(s.Geometry), func(shard int) bool {
		_, merged := slices.BinarySearch(shards, shard)
		return merged
	}), func(int) []probe.Digest { return nil }, m)
}

// Rewrite ORs data into shards, whatever their condition. data must hold all that the layer's marks require.
func (s Shards) Rewrite(ctx context.Context, shards []int, data *layer.Bits, to Destination) error {
	m := s.Needed()
	m.rewrite = uint32(Random())
	return s.sendImages(ctx, shards, paintFrom(data), m, to, s.orImage(ctx, to, true))
}

// orImage sends the image by way of a scratch key: through Lua it is four times slower.
func (s Shards) orImage(ctx context.Context, to Destination, repairing bool) func(*pipe.Batch, int, []byte) *redis.Cmd {
	nonce := NewID()
	return func(b *pipe.Batch, shard int, image []byte) *redis.Cmd {
		key := s.key(shard)
		scratch := scratchKey(key, nonce)
		b.Set(ctx, scratch, image, scratchLife)
		// With its source, so that NOSCRIPT never strands the image or has it sent twice.
		return mergeScript.Eval(ctx, b, []string{key, scratch}, s.header(shard, s.Needed()), image[:headerBytes], s.length(), to.Deadline, repairing)
	}
}
