package remote

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/retry"
	"github.com/bloomsync/bloomsync/internal/transact"
)

// Add appends keys to the log.
func (r *Filter) Add(ctx context.Context, keys probe.Keys) error {
	_, _, err := r.adds.run(ctx, keys, nil, r.addKeys)
	return err
}

// AddWithRetry is Add that retries during an outage.
func (r *Filter) AddWithRetry(ctx context.Context, keys probe.Keys) error {
	return retry.Run(ctx, protocol.NoProgressTimeout, func(err error) bool { return !protocol.Permanent(err) }, func() error {
		return r.addKeys(ctx, keys, nil)
	})
}

func (r *Filter) addKeys(ctx context.Context, keys probe.Keys, _ []result) error {
	if keys.Len == 0 {
		return nil
	}
	err := r.writeInParts(ctx, keys.Len, func(v *view, room protocol.Room, first int) (_ int, err error) {
		part := keys.From(first)
		if room.Keys < min(part.Len, minRoomKeys) {
			if room, err = r.extendForRepeats(ctx, v, room, part); err != nil {
				return 0, err
			}
		}
		part.Len = min(part.Len, room.Keys)
		if isStored, err := r.storeDigests(ctx, v, room, v.Spec.Append(nil, part)); !isStored {
			return 0, err
		}
		return part.Len, nil
	})
	if err != nil {
		return err
	}
	return r.resendLostKeys(ctx)
}

// writeInParts calls write until it has taken keyCount keys. write returns 0 if Redis has refused its entry.
func (r *Filter) writeInParts(ctx context.Context, keyCount int, write func(v *view, room protocol.Room, first int) (int, error)) error {
	_, hasDeadline := ctx.Deadline()
	var refusedSince time.Time
	for done := 0; done < keyCount; {
		v, room, err := r.waitForRoom(ctx)
		if err != nil {
			return err
		}
		writtenCount, err := write(v, room, done)
		done += writtenCount
		switch {
		case err != nil:
			return err
		case writtenCount > 0:
			refusedSince = time.Time{}
		case refusedSince.IsZero():
			refusedSince = time.Now()
		case !hasDeadline && time.Since(refusedSince) > protocol.NoProgressTimeout:
			return v.Fail(fault.ErrInterrupted, "for %v, other writers have changed the state more often than once per round trip", protocol.NoProgressTimeout)
		}
	}
	return nil
}

// minRoomKeys is the room below which a round trip to find repeats saves checkpoints.
const minRoomKeys = 256

// extendForRepeats returns room enlarged by those of the first keys that the top layer's shards have, since they set no bit.
func (r *Filter) extendForRepeats(ctx context.Context, v *view, room protocol.Room, keys probe.Keys) (protocol.Room, error) {
	keys.Len = min(keys.Len, 16*room.Keys+minRoomKeys)
	lookup, found := r.store.Shards(v.Spec.Hasher, v.Top()).Lookup(v.Spec.Append(nil, keys)), make([]bool, keys.Len)
	if _, _, err := r.exchange(ctx, protocol.Request{Known: v.Meta}, lookup); err != nil {
		return room, err
	}
	_ = lookup.Answer(found) // a corrupt shard has no repeats, and the next checkpoint reports it
	for i := 0; i < len(found) && i <= room.Keys; i++ {
		if found[i] {
			room.Keys, room.Limit = room.Keys+1, room.Limit+int64(v.Spec.DigestBytes())
		}
	}
	return room, nil
}

// storeDigests appends one entry, and waits for Redis's replicas. If it returns false and no error, the caller must start over.
func (r *Filter) storeDigests(ctx context.Context, v *view, room protocol.Room, digests []probe.Digest) (isStored bool, err error) {
	reply, err := r.appendEntry(ctx, protocol.Request{Known: v.Meta, Append: r.newAppend(v, room, digests)})
	if err != nil || !reply.Appended {
		return false, err
	}
	err = r.waitForReplicas(ctx, reply.Meta.Head)
	if errors.Is(err, protocol.ErrSuperseded) {
		return false, nil
	}
	return err == nil, err
}

func (r *Filter) newAppend(v *view, room protocol.Room, digests []probe.Digest) *protocol.Append {
	now := v.now()
	return &protocol.Append{Packed: string(v.Spec.Pack(nil, digests)), Stamp: now.Stamp, Limit: room.Limit, Remember: v.Remember(r.grace, now)}
}

func (r *Filter) appendEntry(ctx context.Context, request protocol.Request) (protocol.Reply, error) {
	reply, _, err := r.exchange(ctx, request)
	if err == nil && reply.Appended {
		r.journal.add(&reply.Meta, request.Append.Packed, time.Now())
		r.checkpointer.schedule(&reply.Meta)
		own := request.GetAppendedEntry(&reply)
		r.extendTail(own, &reply.Meta)
		if len(reply.Entries) == 0 {
			reply.Entries = []protocol.Entry{own}
		}
	}
	return reply, r.store.CallForRepair(ctx, err)
}

// waitForReplicas returns [protocol.ErrSuperseded] if the entry has left the log first.
func (r *Filter) waitForReplicas(ctx context.Context, at protocol.Position) error {
	if r.replicas == 0 {
		return nil
	}
	timeout := protocol.NoProgressTimeout
	if _, hasDeadline := ctx.Deadline(); hasDeadline {
		timeout = retry.NoTimeout
	}
	return retry.Run(ctx, timeout, func(err error) bool { return !errors.Is(err, protocol.ErrSuperseded) }, func() error {
		return r.store.AwaitReplicas(ctx, at, r.replicas)
	})
}

// maxClockAge is how long a writer chooses a window's period without reading Redis's time.
const maxClockAge = 10 * time.Second

// waitForRoom does all that must precede an append. It commits only on the basis of a view that it has just read.
func (r *Filter) waitForRoom(ctx context.Context) (v *view, room protocol.Room, err error) {
	v = r.view.Load()
	if v.clock.Due(&v.State, time.Now(), maxClockAge) {
		v, err = r.refreshView(ctx)
	}
	var (
		advances protocol.Advances
		fullAt   protocol.Stamp // the log's head when the top layer first appeared to be full
		isFresh  bool
	)
	for err == nil {
		room = v.Room(v.shardKeys, v.countedAt, v.now())
		if room.Need == protocol.LargerLayer && isFresh && fullAt == 0 {
			fullAt = v.Head.Stamp
		}
		switch {
		case v.NeedsDeclaration(r.grace):
			v, err = r.commit(ctx, v, protocol.Declare(r.grace))
		case room.Need == protocol.Nothing && v.isCounted:
			return v, room, nil
		case !isFresh || !v.isCounted:
			knownVersion := v.Version
			v, err = r.countShardKeys(ctx, v)
			isFresh = err == nil && v.Version == knownVersion // otherwise a checkpoint's keys may count twice
			continue
		// The log's keys count as new until a checkpoint shows how many are repeats.
		case room.Need == protocol.Checkpoint, room.Need == protocol.LargerLayer && v.Unsaved() > 0 && v.Watermark.Stamp < fullAt:
			err = r.checkpointer.runAndWait(ctx)
		default:
			v, err = r.commit(ctx, v, advances.Next(v.Top(), room.Need, time.Now()))
			fullAt = 0
		}
		isFresh = false
	}
	return nil, room, r.store.CallForRepair(ctx, err)
}

func (r *Filter) commit(ctx context.Context, v *view, edit protocol.Edit) (*view, error) {
	if _, err := transact.Apply(ctx, r.store, edit, transact.Options{Clock: v.clock}); err != nil {
		return nil, err
	}
	m, reading, err := r.store.Read(ctx) // unlike a poll, it notices a missing log
	if err != nil {
		return nil, err
	}
	return r.updateView(m, reading)
}

// countShardKeys refreshes the view. It is counted unless the top layer has changed since known.
func (r *Filter) countShardKeys(ctx context.Context, known *view) (*view, error) {
	reply, v, err := r.exchange(ctx, protocol.Request{Known: known.Meta, Count: true})
	if err != nil || !hasSameTop(&known.Meta, &v.Meta) {
		return v, err
	}
	if math.IsInf(reply.TopKeys, 1) && v.Room(0, v.Written, v.now()).Need == protocol.Nothing {
		return nil, v.Fail(fault.ErrCorrupt, "a shard of its newest layer is missing")
	}
	counted := *v
	counted.isCounted, counted.shardKeys, counted.countedAt = true, reply.TopKeys, min(known.State.Written, v.State.Written)
	r.view.Store(&counted)
	return &counted, nil
}
