// Package transact carries out the work on a filter in Redis that takes several
// round trips and no copy: edits of its state, leases, loads and inspections.
package transact

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/store"
)

// Options are those of Apply.
type Options struct {
	Clock    protocol.Clock // what the caller knows of Redis's
	Progress *pipe.Progress
}

// Result is what Apply has done.
type Result struct {
	Committed bool
	Base      protocol.Meta // of the last attempt
	Reading   protocol.Reading
	Uploads   []protocol.Upload // of the last attempt, which may have been committed even after an error
}

// transaction is the I/O of one Edit.
type transaction struct {
	*store.Filter
	Options
	change *protocol.Change

	staged    []protocol.Layer
	deadlines map[string]int64 // that the shards written so far were given, by layer
	stops     []func()

	triedCommit bool
}

// Apply commits what edit makes of the state, and starts over on a conflict.
func Apply(ctx context.Context, f *store.Filter, edit protocol.Edit, o Options) (result Result, err error) {
	t := &transaction{Filter: f, Options: o, change: protocol.NewChange(store.Random()), deadlines: map[string]int64{}}
	defer func() { t.cleanUp(ctx, result.Committed) }()
	for c := t.change; !result.Committed && err == nil; {
		if result.Base, result.Reading, err = f.Read(ctx); err != nil {
			break
		}
		t.Clock.Note(result.Reading)
		if err = c.Run(edit, result.Base, t.Clock.At(time.Now())); errors.Is(err, protocol.ErrUnchanged) {
			return result, nil
		}
		var outdated bool
		if err == nil {
			outdated, err = t.write(ctx)
		}
		if err == nil && !outdated {
			result.Uploads, t.triedCommit = c.Uploads, true
			result.Committed, err = f.Commit(ctx, c)
		}
	}
	if result.Committed || t.triedCommit && err != nil { // which may have come after the commit
		err = cmp.Or(err, pipe.Interruptibly(ctx, func() error { return t.settleDeadlines(context.WithoutCancel(ctx), result.Committed) }))
	}
	return result, err
}

// write does all that must come before the commit. outdated says that a layer has been retired meanwhile.
func (t *transaction) write(ctx context.Context) (outdated bool, err error) {
	c, bytes := t.change, 0
	for _, w := range c.Writes {
		if w.Data != nil {
			bytes += len(w.Shards) * w.ShardBytes()
		}
	}
	if bytes > 0 && c.Anchor != (protocol.Position{}) && c.Anchor != c.Base.Head {
		// On another master, these bits would overfill a layer that has taken other keys.
		if err := t.CheckEntry(ctx, c.Anchor); err != nil {
			return false, err
		}
	}
	if bytes > 0 {
		t.Progress.Expect(uint64(bytes))
	}
	for _, w := range c.Writes {
		shards, to := t.Shards(c.Next.Spec.Hasher, w.Layer), store.Destination{Deadline: c.Next.Deadline, Progress: t.Progress}
		var err error
		if !w.New {
			to.Deadline = c.Base.Deadline
			err = RetiredOr(ctx, t.Filter, w.Layer, shards.Merge(ctx, w.Shards, w.Data, store.Marks{Through: w.Through, Merged: w.Merged}, to))
		} else if err = t.stage(ctx, w.Layer); err == nil {
			err = shards.Create(ctx, w.Data, to)
		}
		t.deadlines[w.ID] = to.Deadline
		if errors.Is(err, protocol.ErrSuperseded) {
			c.Redo(w)
			outdated = true
		} else if err != nil {
			return false, err
		}
	}
	return outdated, t.extendDeadlines(ctx)
}

// stage keeps a layer listed as an upload until the transaction ends.
func (t *transaction) stage(ctx context.Context, l protocol.Layer) error {
	t.staged = append(t.staged, l)
	clock := t.Clock
	t.stops = append(t.stops, pipe.Every(ctx, store.UploadLease/6, func(ctx context.Context) {
		_ = t.Restage(ctx, l, clock.At(time.Now()).Redis) // a listing that cannot be renewed makes the commit fail
	}))
	return t.Stage(ctx, l, clock.At(time.Now()).Redis, t.change.Next.Deadline)
}

// extendDeadlines runs before the commit: no shard may expire before its meta hash.
func (t *transaction) extendDeadlines(ctx context.Context) (err error) {
	c := t.change
	next, old := c.Next.Deadline, c.Base.Deadline
	for _, l := range c.NewLayers() {
		if t.deadlines[l.ID] != next && err == nil {
			t.deadlines[l.ID], err = next, t.SetDeadline(ctx, l, next)
		}
	}
	for _, l := range c.Base.Layers {
		if c.Next.Index(l.ID) >= 0 && old != 0 && (next == 0 || next > old) && err == nil {
			err = t.ExtendDeadline(ctx, l, next, c.Now)
		}
	}
	return err
}

// settleDeadlines runs after a commit that has moved the deadline. Of writers
// that race, the last to get here leaves the shards as the state says.
func (t *transaction) settleDeadlines(ctx context.Context, committed bool) error {
	c := t.change
	if c.Next.Deadline == c.Base.Deadline || len(c.NewLayers()) == len(c.Next.Layers) || c.Log == protocol.RecoverLog {
		return nil
	}
	if !committed { // as far as is known
		if m, _, err := t.Read(ctx); err != nil || cmp.Or(m.Deadline, m.Expiry.Deadline) != c.Next.Deadline {
			return err
		}
	}
	for s := c.Next; ; {
		for _, l := range s.Layers {
			if err := t.SetDeadline(ctx, l, s.Deadline); err != nil {
				return err
			}
		}
		m, _, err := t.Read(ctx)
		if err != nil || !m.Exists() || m.Deadline == s.Deadline {
			return err
		}
		s = m.State
	}
}

// cleanUp removes what was retired, and what was uploaded but not committed.
// What it cannot remove stays listed for a later sweep.
func (t *transaction) cleanUp(ctx context.Context, committed bool) {
	for _, stop := range t.stops {
		stop()
	}
	c := t.change
	if committed && len(c.Retired) == 0 && c.Log == protocol.KeepLog && len(t.staged) == len(c.NewLayers()) || !committed && t.staged == nil {
		return
	}
	pipe.CleanUp(ctx, func(ctx context.Context) { _ = t.Sweep(ctx, t.Clock.At(time.Now()), t.staged...) })
}

// RetiredOr returns [protocol.ErrSuperseded] if err is damage to l and l has left the state, and else err.
func RetiredOr(ctx context.Context, f *store.Filter, l protocol.Layer, err error) error {
	if errors.Is(err, fault.ErrCorrupt) {
		if m, _, errRead := f.Read(ctx); errRead == nil && m.Index(l.ID) < 0 {
			return protocol.ErrSuperseded
		}
	}
	return err
}
