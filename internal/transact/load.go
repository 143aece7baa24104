package transact

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/store"
	"github.com/bloomsync/bloomsync/internal/words"
)

// Snapshot is a state and the log from its watermark through its head. With
// the shards, it is the whole filter.
type Snapshot struct {
	protocol.Meta
	Now protocol.Moment
	Log []protocol.Entry
}

// ReadSnapshot reads one, again if checkpoints trim the log meanwhile. If lazy, it
// leaves the log out once the shards hold all that was there at first; checkpoints
// can then not outrun it.
func ReadSnapshot(ctx context.Context, f *store.Filter, clock protocol.Clock, lazy bool) (s Snapshot, err error) {
	var first, last protocol.Meta
	for tries := 0; ; tries++ {
		var reading protocol.Reading
		if s.Meta, reading, err = f.Read(ctx); err != nil {
			return s, err
		}
		clock.Note(reading)
		if s.Now = clock.At(time.Now()); tries == 0 {
			first = s.Meta
		}
		if err := s.Check(); err != nil || lazy && s.Watermark.Stamp >= first.Head.Stamp {
			return s, err
		}
		// A log that breaks off twice in the same place was not just being trimmed.
		if s.Log, err = f.ReadLog(ctx, s.Watermark, &s.Meta); !errors.Is(err, protocol.ErrSuperseded) {
			return s, err
		} else if s.Watermark == last.Watermark && s.Head.Stamp >= last.Head.Stamp {
			return s, s.Fail(fault.ErrCorrupt, "its log has lost entries")
		}
		last = s.Meta
	}
}

// Digests returns the logged digests of one layer, and the stamp of the last.
func (s *Snapshot) Digests(layerID string) (digests []probe.Digest, last protocol.Stamp) {
	for _, e := range s.Log {
		if e.Layer == layerID {
			digests, last = s.Spec.Unpack(digests, e.Digests), e.At.Stamp
		}
	}
	return digests, last
}

// Load copies the filter, with every key that was flushed before the call.
func Load(ctx context.Context, f *store.Filter, integers bool, progress *pipe.Progress) (*layer.List, error) {
	for {
		s, err := ReadSnapshot(ctx, f, protocol.Clock{}, true)
		if err == nil {
			err = s.Spec.CheckKeys(integers)
		}
		if err == nil && s.NeedsScan() {
			err = fault.New(fault.ErrIncomplete, "%q", f.Name)
		}
		var list *layer.List
		if err == nil {
			list, err = s.load(ctx, f, progress)
		}
		if !errors.Is(err, protocol.ErrSuperseded) {
			return list, f.CallForRepair(ctx, err)
		}
	}
}

func (s *Snapshot) load(ctx context.Context, f *store.Filter, progress *pipe.Progress) (*layer.List, error) {
	live := s.Live(s.Now)
	progress.Expect(layer.TotalBytes(protocol.ShapesOf(live)))
	layers := make([]layer.Layer, len(live))
	for i, stored := range live {
		all, err := s.readShards(ctx, f, stored, int(stored.Shards), progress)
		if err != nil {
			return nil, err
		}
		layers[i] = layer.Layer{Shape: stored.Shape, Data: layer.BitsFromWords(all, stored.Geometry)}
		var digests []probe.Digest
		for _, e := range s.Log {
			if e.Layer == stored.ID {
				digests = s.Spec.Unpack(digests[:0], e.Digests)
				layers[i].Data.Add(digests)
			}
		}
	}
	return layer.NewList(s.Spec, layers), nil
}

// readShards returns the words of l's first shardCount shards, without the log's keys.
func (s *Snapshot) readShards(ctx context.Context, f *store.Filter, l protocol.Layer, shardCount int, progress *pipe.Progress) (words.Array, error) {
	array, err := words.New(uint64(shardCount) * uint64(l.ShardBytes()))
	if err != nil {
		return nil, err
	}
	sink := &privateSink{words: array}
	if err := f.Shards(s.Spec.Hasher, l).Read(ctx, protocol.AllShards(l.Geometry)[:shardCount], sink, progress); err != nil {
		return nil, err
	}
	if damage := sink.damage.Load(); damage != nil {
		return nil, RetiredOr(ctx, f, l, *damage)
	}
	return array, nil
}

// privateSink reads shards into memory that nobody else sees yet.
type privateSink struct {
	words  words.Array
	damage atomic.Pointer[error]
}

func (p *privateSink) Take(shard int, bits []byte, _ protocol.ShardVersion, damage error) {
	p.words[shard*len(bits)/8:][:len(bits)/8].Decode(bits)
	if damage != nil {
		p.damage.CompareAndSwap(nil, new(damage))
	}
}
