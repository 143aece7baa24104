package bloomsync

import (
	"cmp"
	"context"
	"iter"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/once"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/remote"
)

// Remote uses a filter with no local copy of its bits: every call asks Redis. It
// suits short-lived processes and filters larger than their client's memory. It
// is safe for concurrent use, and concurrent calls share round trips.
//
// After a restart or failover of Redis, its next lookup or Close, or an Add a second later, sends the keys that
// it has added in the last minute again, up to 4 MiB of digests. It repairs nothing else.
type Remote[K Key] struct {
	filter *remote.Filter
	keys   probe.KeyType
	once   once.Runner
	cancel context.CancelFunc // ends once.Lifetime
}

// OpenRemote opens the filter called name. Its first lookup reads the keys that are in the log and not yet
// in the shards: at most 4 MiB of digests if the filter has the [Mirror] option, and otherwise up to half its size.
func OpenRemote[K Key](ctx context.Context, rdb redis.UniversalClient, name string, opts ...RemoteOption) (*Remote[K], error) {
	s := settingsOf(opts, RemoteOption.applyRemote)
	s.mirror = !s.unmirrored
	stored, wish, err := bindForOpening[K](rdb, name, s)
	if err != nil {
		return nil, err
	}
	filter, err := remote.Open(ctx, stored, remote.Config{Create: wish.Create, Integers: wish.Integers, Grace: s.grace, Replicas: s.replicas})
	if err != nil {
		return nil, err
	}
	lifetime, cancel := context.WithCancel(context.Background())
	return &Remote[K]{filter: filter, keys: probe.TypeFor[K](), once: once.Runner{Store: stored, Lifetime: lifetime}, cancel: cancel}, nil
}

func (r *Remote[K]) isClosed() bool { return r.once.Lifetime.Err() != nil }

// Add returns nil when key is in Redis. It usually takes one round trip.
func (r *Remote[K]) Add(ctx context.Context, key K) error { return r.AddBatch(ctx, []K{key}) }

// AddBatch is Add for any number of keys. After an error some of them may be added.
func (r *Remote[K]) AddBatch(ctx context.Context, keys []K) error {
	if r.isClosed() {
		return ErrClosed
	}
	return r.filter.Add(ctx, probe.KeysOf(r.keys, keys))
}

// AddAll is AddBatch for the keys of an iterator, which may reuse its buffer.
func (r *Remote[K]) AddAll(ctx context.Context, keys iter.Seq[K]) error {
	return probe.InBatches(keys, 1<<16, func(batch []K) error { return cmp.Or(context.Cause(ctx), r.AddBatch(ctx, batch)) })
}

// Test reports whether key may have been added, in one round trip, or more if the
// filter has changed much since the last call. With an error it returns true.
func (r *Remote[K]) Test(ctx context.Context, key K) (bool, error) {
	var found [1]bool
	err := r.TestBatch(ctx, []K{key}, found[:])
	return found[0], err
}

// TestBatch sets found[i] to Test(keys[i]). With an error every answer is true.
// It panics if found is shorter than keys.
func (r *Remote[K]) TestBatch(ctx context.Context, keys []K, found []bool) error {
	if found = probe.SliceResults(len(keys), found); r.isClosed() {
		return fault.FailOpen(found, ErrClosed)
	}
	return r.filter.Test(ctx, probe.KeysOf(r.keys, keys), found)
}

// AddIfNew is [Shared.AddIfNew]. Remote and Shared handles agree on the winner.
func (r *Remote[K]) AddIfNew(ctx context.Context, key K) (bool, error) {
	var won [1]bool
	err := r.AddIfNewBatch(ctx, []K{key}, won[:])
	return won[0], err
}

// AddIfNewBatch is [Shared.AddIfNewBatch].
func (r *Remote[K]) AddIfNewBatch(ctx context.Context, keys []K, added []bool) error {
	added = probe.SliceResults(len(keys), added)
	if clear(added); r.isClosed() {
		return ErrClosed
	}
	return r.filter.Claim(ctx, probe.KeysOf(r.keys, keys), added)
}

// TestFresh is Test, which is always fresh. It and Flush make Remote a [Handle].
func (r *Remote[K]) TestFresh(ctx context.Context, key K) (bool, error) { return r.Test(ctx, key) }

// TestFreshBatch is TestBatch.
func (r *Remote[K]) TestFreshBatch(ctx context.Context, keys []K, found []bool) error {
	return r.TestBatch(ctx, keys, found)
}

// Flush has nothing to wait for: an Add that has returned is in Redis.
func (r *Remote[K]) Flush(ctx context.Context) error { return r.AddBatch(ctx, nil) }

// Sync has no copy to bring up to date.
func (r *Remote[K]) Sync(ctx context.Context) error { return r.Flush(ctx) }

// Stats estimates the filter's contents from a sample of its shards. With an
// error it has only a FalsePositiveRate of 1.
func (r *Remote[K]) Stats(ctx context.Context) (Stats, error) {
	if r.isClosed() {
		return unavailableStats, ErrClosed
	}
	stats, err := r.filter.Stats(ctx)
	if err != nil {
		return unavailableStats, err
	}
	return Stats(stats), nil
}

// Close cancels the work of Once, sends again the keys that a failover may have lost, and waits for a checkpoint that is due.
func (r *Remote[K]) Close(ctx context.Context) error {
	r.cancel()
	return r.filter.Close(ctx)
}
