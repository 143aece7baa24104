package transact

import (
	"context"
	"errors"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/store"
)

// Checkpoint sets the bits of the log's digests in the shards and raises the watermark, with no
// copy of the filter. It restarts a lost log that had no unsaved entry. The caller holds the lease.
func Checkpoint(ctx context.Context, f *store.Filter, clock protocol.Clock, trimsAll bool) (Result, error) {
	s, err := ReadSnapshot(ctx, f, clock, false)
	if isHarmless := errors.Is(err, fault.ErrCorrupt) && s.Health == protocol.NoLog && s.Unsaved() == 0; err != nil && !isHarmless {
		return Result{}, err
	}
	if s.Unsaved() == 0 && s.Health == protocol.Sound && !trimsAll {
		return Result{}, nil
	}
	var saved []protocol.Held
	for _, l := range s.Live(s.Now) {
		digests, through := s.Digests(l.ID)
		if len(digests) == 0 {
			continue
		}
		if err := f.Shards(s.Spec.Hasher, l).Set(ctx, digests, store.Marks{Through: through}, store.Destination{Deadline: s.Deadline}); err != nil {
			return Result{}, RetiredOr(ctx, f, l, err)
		}
		l.Through = through
		saved = append(saved, protocol.Held{Layer: l})
	}
	return Apply(ctx, f, protocol.SaveLog(s.Meta, saved, trimsAll), Options{Clock: clock})
}

// StartMirroring makes the filter a mirrored one, and checkpoints it unless another process is doing so.
func StartMirroring(ctx context.Context, f *store.Filter, clock protocol.Clock) error {
	if _, err := Apply(ctx, f, protocol.StartMirroring, Options{Clock: clock}); err != nil {
		return err
	}
	err := Holding(ctx, f, protocol.CheckpointJob, func(ctx context.Context, _ string) error {
		_, err := Checkpoint(ctx, f, clock, false)
		return err
	})
	if fault.IsAny(err, protocol.ErrLeased, protocol.ErrSuperseded) {
		return nil
	}
	return err
}
