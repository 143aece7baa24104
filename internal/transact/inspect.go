package transact

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/store"
)

// Report is what Inspect finds.
type Report struct {
	Snapshot
	Stats         layer.Stats
	ShardsPerNode map[string]int
	Damage        []error
}

// Inspect describes the filter and changes nothing.
func Inspect(ctx context.Context, f *store.Filter, depth store.Depth, progress *pipe.Progress) (Report, error) {
	for {
		r, err := inspect(ctx, f, depth, progress)
		if !errors.Is(err, protocol.ErrSuperseded) {
			return r, err
		}
	}
}

func inspect(ctx context.Context, f *store.Filter, depth store.Depth, progress *pipe.Progress) (r Report, err error) {
	if r.Snapshot, err = ReadSnapshot(ctx, f, protocol.Clock{}, false); errors.Is(err, fault.ErrCorrupt) {
		r.Damage = append(r.Damage, err)
	} else if err != nil {
		return r, err
	}
	live := r.Live(r.Now)
	progress.Expect(layer.TotalBytes(protocol.ShapesOf(live)))
	for _, l := range live {
		damage, err := f.Shards(r.Spec.Hasher, l).Audit(ctx, depth, progress)
		if err != nil {
			return r, err
		}
		shards := slices.Sorted(maps.Keys(damage))
		if len(shards) > 0 && errors.Is(RetiredOr(ctx, f, l, damage[shards[0]]), protocol.ErrSuperseded) {
			return r, protocol.ErrSuperseded
		}
		for _, shard := range shards {
			r.Damage = append(r.Damage, damage[shard])
		}
	}
	if r.ShardsPerNode, err = f.ShardsPerNode(ctx, live); err == nil {
		r.Stats, err = r.Snapshot.Stats(ctx, f)
	}
	return r, err
}

// Stats estimates the contents from samples of the shards and of the log.
func (s *Snapshot) Stats(ctx context.Context, f *store.Filter) (layer.Stats, error) {
	live := s.Live(s.Now)
	keys := make([]float64, len(live))
	for i, l := range live {
		savedKeys, err := f.Shards(s.Spec.Hasher, l).EstimateKeys(ctx)
		if err != nil {
			return layer.Stats{}, err
		}
		unsavedKeys, err := s.estimateUnsavedKeys(ctx, f, l)
		if err != nil {
			return layer.Stats{}, err
		}
		keys[i] = savedKeys + unsavedKeys
	}
	return s.Spec.ModelStats(protocol.ShapesOf(live), keys), nil
}

// maxSampleKeys gives an estimate a standard deviation of 2 to 3%.
const maxSampleKeys = 2500

// estimateUnsavedKeys estimates the distinct keys that the log has for l and its shards lack.
func (s *Snapshot) estimateUnsavedKeys(ctx context.Context, f *store.Filter, l protocol.Layer) (float64, error) {
	digests, _ := s.Digests(l.ID)
	sample, samplePeriod := map[probe.Digest]bool{}, uint64(1)
	for _, d := range digests {
		if d.Lo%samplePeriod == 0 {
			sample[d] = true
		}
		if len(sample) > maxSampleKeys {
			samplePeriod *= 2
			maps.DeleteFunc(sample, func(d probe.Digest, _ bool) bool { return d.Lo%samplePeriod != 0 })
		}
	}
	if len(sample) == 0 {
		return 0, nil
	}
	lookup, found := f.Shards(s.Spec.Hasher, l).Lookup(slices.Collect(maps.Keys(sample))), make([]bool, len(sample))
	if _, err := f.Exchange(ctx, &protocol.Request{Known: s.Meta}, store.Extras{Lookups: []*store.Lookup{lookup}}); err != nil {
		return 0, err
	}
	_ = lookup.Answer(found) // the keys of a corrupt shard count as unsaved
	return float64(samplePeriod) * float64(len(slices.DeleteFunc(found, func(isFound bool) bool { return isFound }))), nil
}
