package bloomsync

import (
	"cmp"
	"context"
	"iter"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/deadline"
	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/replica"
	"github.com/bloomsync/bloomsync/internal/store"
)

// Shared is a local replica of a filter in Redis, kept in step with every other
// process that has it open. It is safe for concurrent use, and must be closed.
//
// Calls that wait for Redis ride out an outage until their context ends. With
// no deadline they return [ErrStale] once nothing has worked for 10 s, but for
// an Add on a full backlog, which goes on waiting.
type Shared[K Key] struct {
	view    *probe.Current // the replica's, one load nearer
	staleAt *deadline.Deadline
	replica *replica.Replica
	keys    probe.KeyType
}

// Open loads the filter called name and starts to follow it. A missing one is
// [ErrNotFound], unless [CreateIfMissing] is given. ctx bounds only the opening.
// The caller owns rdb, and must keep it open until Close.
func Open[K Key](ctx context.Context, rdb redis.UniversalClient, name string, opts ...OpenOption) (*Shared[K], error) {
	stored, config, err := replicaConfig[K](rdb, name, nil, settingsOf(opts, OpenOption.applyOpen))
	if err != nil {
		return nil, err
	}
	return sharedOf[K](replica.Open(ctx, stored, config))
}

func sharedOf[K Key](r *replica.Replica, err error) (*Shared[K], error) {
	if err != nil {
		return nil, err
	}
	return &Shared[K]{&r.View, &r.StaleAt, r, probe.TypeFor[K]()}, nil
}

func replicaConfig[K Key](rdb redis.UniversalClient, name string, source replica.Source, s settings) (*store.Filter, replica.Config, error) {
	stored, wish, err := bindForOpening[K](rdb, name, s)
	switch {
	case err != nil:
	case s.backlog < 1 || s.backlog > 1<<28:
		err = fault.New(ErrInvalid, "the backlog must be from 1 to 2^28 keys, not %d", s.backlog)
	case s.maxStaleness < 0:
		err = fault.New(ErrInvalid, "the staleness bound %v is negative", s.maxStaleness)
	case s.readOnly && wish.Create != nil:
		err = fault.New(ErrInvalid, "a read-only replica cannot create the filter")
	case s.policy != RebuildPolicy{} && (source == nil || s.readOnly):
		err = fault.New(ErrInvalid, "AutoRebuild needs OpenFrom, and a replica that may write")
	case s.policy.Age < 0 || s.policy.Layers < 0 || !(s.policy.Rate >= 0 && s.policy.Rate < 1):
		err = fault.New(ErrInvalid, "AutoRebuild needs an age and a number of layers that are not negative, and a rate below 1, not %+v", s.policy)
	}
	return stored, replica.Config{
		Keys: probe.TypeFor[K](), Wish: wish, MaxStaleness: s.maxStaleness, Backlog: s.backlog, FailWhenFull: s.failWhenFull,
		ReadOnly: s.readOnly, Replicas: s.replicas, Grace: s.grace, CanScan: source != nil && !s.readOnly, Policy: protocol.RebuildPolicy(s.policy),
		Offline: s.offline, AllowShrink: s.allowShrink, Source: source, Progress: s.progress, OnEvent: s.eventHandler(name),
	}, err
}

// Add makes key present here at once, and sends it in the background. It waits
// only while the backlog is full. A process that dies loses what it has not flushed.
func (s *Shared[K]) Add(ctx context.Context, key K) error {
	return s.replica.Add(ctx, one(s.keys, &key))
}

// AddBatch is Add for many keys. After an error some of them may be added.
func (s *Shared[K]) AddBatch(ctx context.Context, keys []K) error {
	return s.replica.Add(ctx, probe.KeysOf(s.keys, keys))
}

// AddAll is AddBatch for the keys of an iterator, which may reuse its buffer. It
// takes them a few hundred at a time, and stops if ctx ends.
func (s *Shared[K]) AddAll(ctx context.Context, keys iter.Seq[K]) error {
	return probe.InBatches(keys, 2*probe.Chunk, func(batch []K) error { return cmp.Or(context.Cause(ctx), s.AddBatch(ctx, batch)) })
}

// Test reports whether key may have been added, without a lock, an allocation
// or a round trip. In place of a "no" that it cannot trust it returns true
// and an error that matches [ErrStale], or after Close [ErrClosed].
func (s *Shared[K]) Test(key K) (found bool, err error) {
	found = runInlined(func() (isPresent bool) {
		isStale := s.staleAt.HasPassed()
		view := s.view.Load()
		if bytes, isBytes := asBytes(s.keys, &key); isBytes {
			isPresent = probe.TestBytes(view, bytes)
		} else {
			isPresent = probe.TestInteger(view, asInteger(s.keys, &key))
		}
		if (isStale || view.Doubt != nil) && !isPresent { // in this order, no branch depends on the answer
			isPresent, err = true, fault.DoubtOrStale(view.Doubt, true)
		}
		return isPresent
	})
	return found, err
}

// TestBatch sets found[i] to Test(keys[i]). With an error every answer is true.
// It panics if found is shorter than keys.
func (s *Shared[K]) TestBatch(keys []K, found []bool) error {
	return s.replica.TestBatch(probe.KeysOf(s.keys, keys), probe.SliceResults(len(keys), found))
}

// TestFresh is Test with a "no" confirmed by a Sync, so that it finds every key
// flushed before the call. While Redis is known to be out of reach it returns
// true and [ErrStale] at once.
func (s *Shared[K]) TestFresh(ctx context.Context, key K) (bool, error) {
	if found, err := s.Test(key); found && err == nil {
		return true, nil
	}
	if err := s.replica.Sync(ctx, true); err != nil {
		return true, err
	}
	return s.Test(key)
}

// TestFreshBatch sets found[i] to TestFresh(keys[i]), with one Sync for all. With
// an error every answer is true. It panics if found is shorter than keys.
func (s *Shared[K]) TestFreshBatch(ctx context.Context, keys []K, found []bool) error {
	if err := s.TestBatch(keys, found); err == nil && !slices.Contains(found[:len(keys)], false) {
		return nil
	}
	if err := s.replica.Sync(ctx, true); err != nil {
		return fault.FailOpen(found[:len(keys)], err)
	}
	return s.TestBatch(keys, found)
}

// AddIfNew adds key and reports whether it was absent. Of all processes that
// race on a new key one gets true; for a false positive none does. A new key
// costs a round trip, which concurrent calls share. After an error that matches
// [ErrUndecided] the key may be added with nobody told that they won; after
// any other it has not been added.
func (s *Shared[K]) AddIfNew(ctx context.Context, key K) (bool, error) {
	var won [1]bool
	err := s.replica.Claim(ctx, one(s.keys, &key), won[:])
	return won[0], err
}

// AddIfNewBatch sets added[i] to AddIfNew(keys[i]), in order. A true holds even
// if there is an error. It panics if added is shorter than keys.
func (s *Shared[K]) AddIfNewBatch(ctx context.Context, keys []K, added []bool) error {
	return s.replica.Claim(ctx, probe.KeysOf(s.keys, keys), probe.SliceResults(len(keys), added))
}

// Flush returns nil when every earlier Add of this replica is in Redis; see also [WaitForReplicas].
func (s *Shared[K]) Flush(ctx context.Context) error { return s.replica.Flush(ctx) }

// Sync returns nil when this replica holds all that anyone flushed before the
// call. Concurrent calls share round trips.
func (s *Shared[K]) Sync(ctx context.Context) error { return s.replica.Sync(ctx, false) }

// Stats describes the local copy, without the backlog, as [Filter.Stats] does.
// With no copy, as after Close, it has only a FalsePositiveRate of 1.
func (s *Shared[K]) Stats() Stats { return Stats(s.replica.Stats()) }

// Filter returns an independent copy, or the error that Test would give for an absent key.
func (s *Shared[K]) Filter() (*Filter[K], error) {
	f := &Filter[K]{keys: s.keys}
	if err := s.replica.CopyInto(&f.stack); err != nil {
		return nil, err
	}
	return f, nil
}

// Close flushes, puts back what it finds that Redis has lost, and stops the
// replica. If it cannot, because ctx ends or, without a deadline, nothing works
// for 2 s, the error says what is left. A ctx that has already ended counts as
// one without a deadline. Later calls do nothing.
func (s *Shared[K]) Close(ctx context.Context) error { return s.replica.Close(ctx) }
