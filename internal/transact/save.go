package transact

import (
	"context"
	"errors"
	"slices"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/retry"
	"github.com/bloomsync/bloomsync/internal/store"
)

// Save merges list into the filter, which it creates if need be. Saves take turns
// under a lease: two that had both measured a layer could overfill it together.
func Save(ctx context.Context, f *store.Filter, list *layer.List, settings protocol.Settings, o Options) error {
	isConflict := func(err error) bool { return fault.IsAny(err, protocol.ErrLeased, protocol.ErrSuperseded) }
	return retry.Run(ctx, retry.NoTimeout, isConflict, func() error {
		return Holding(ctx, f, protocol.SaveJob, func(ctx context.Context, _ string) error {
			plan := protocol.SavePlan{Settings: settings, List: list}
			if err := planAndReserve(ctx, f, &plan); err != nil {
				return err
			}
			_, err := Apply(ctx, f, plan.Commit, o)
			return err
		})
	})
}

func planAndReserve(ctx context.Context, f *store.Filter, plan *protocol.SavePlan) error {
	if err := planSave(ctx, f, plan); err != nil || plan.Base.Vacant() {
		return err
	}
	reservation, err := Apply(ctx, f, plan.Reserve, Options{})
	if err != nil || !reservation.Committed {
		return err
	}
	reservedID := plan.Base.Top().ID
	if err := planSave(ctx, f, plan); err != nil || plan.Base.Vacant() { // writers may have added keys before the reservation
		return err
	}
	if top := len(plan.Base.Layers) - 1; plan.Base.Top().ID != reservedID && plan.AddedKeys[top] > 0 {
		return protocol.ErrSuperseded
	}
	return nil
}

// planSave measures the stored layers and fills in plan's Base and MergePlan.
func planSave(ctx context.Context, f *store.Filter, plan *protocol.SavePlan) error {
	s, err := ReadSnapshot(ctx, f, protocol.Clock{}, false)
	if plan.Base = s.Meta; errors.Is(err, fault.ErrNotFound) {
		return nil
	}
	if err == nil {
		err = plan.CheckSave(&s.Meta)
	}
	if err != nil {
		return err
	}
	var digests []probe.Digest
	samples := make([]layer.Sample, len(s.Layers))
	for i, l := range s.Layers {
		samples[i] = layer.Sample{Shape: l.Shape, Closed: l.Born < s.Cutoff}
		sharesPeriod := slices.ContainsFunc(plan.List.Layers, func(in layer.Layer) bool { return in.Until == l.Until })
		if samples[i].Closed || !sharesPeriod || s.Spec.Fixed {
			continue
		}
		if samples[i].Words, err = s.readShards(ctx, f, l, layer.CountedShards(l.Geometry), nil); err != nil {
			return err
		}
		for _, e := range s.Log {
			if e.Layer == l.ID {
				digests = s.Spec.Unpack(digests[:0], e.Digests)
				samples[i].Add(digests)
			}
		}
	}
	plan.MergePlan, err = s.Spec.PlanMerge(samples, layer.Samples(plan.List.Layers))
	return err
}
