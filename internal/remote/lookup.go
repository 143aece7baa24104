package remote

import (
	"context"
	"errors"
	"slices"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/store"
)

// maxLookupKeys bounds the memory and the time of one pipeline.
const maxLookupKeys = 8192

// Test answers keys, usually in one round trip for each few thousand. After an error every answer is true.
func (r *Filter) Test(ctx context.Context, keys probe.Keys, found []bool) error {
	results := make([]result, keys.Len)
	isMerged, _, err := r.tests.run(ctx, keys, results, r.testKeys)
	if isMerged && errors.Is(err, fault.ErrIncomplete) && !slices.ContainsFunc(results, func(r result) bool { return r != present }) {
		err = nil // it applies only to another call's absent key
	} else if isMerged && r.mayBeOfOtherCall(err) {
		err = r.testKeys(ctx, keys, results)
	}
	for i, result := range results {
		found[i] = result != absent
	}
	return fault.FailOpen(found, err)
}

// mayBeOfOtherCall reports whether the error of merged calls can be due to another
// call's key: its shard may be corrupt, or on a Cluster node that is down.
func (r *Filter) mayBeOfOtherCall(err error) bool {
	return errors.Is(err, fault.ErrCorrupt) || err != nil && r.store.Client.Cluster != nil && !protocol.Permanent(err)
}

func (r *Filter) testKeys(ctx context.Context, keys probe.Keys, results []result) (err error) {
	found := make([]bool, min(keys.Len, maxLookupKeys))
	for first := 0; first < keys.Len && err == nil; first += maxLookupKeys {
		part := keys.From(first)
		part.Len = min(part.Len, maxLookupKeys)
		if _, err = r.lookUp(ctx, part, found[:part.Len]); err == nil || errors.Is(err, fault.ErrIncomplete) {
			for i, isFound := range found[:part.Len] {
				results[first+i] = toResult(isFound)
			}
		}
	}
	return err
}

// lookUp fills found, and returns the tail through which its answers hold.
func (r *Filter) lookUp(ctx context.Context, keys probe.Keys, found []bool) (*tail, error) {
	for {
		t, err := r.tryLookUp(ctx, keys, found)
		if !errors.Is(err, protocol.ErrSuperseded) {
			return t, r.store.CallForRepair(ctx, err)
		}
	}
}

func (r *Filter) tryLookUp(ctx context.Context, keys probe.Keys, found []bool) (*tail, error) {
	known, resendCount := r.tail.Load(), r.journal.resendCount.Load()
	digests := known.meta.Spec.Append(nil, keys)
	var lookups []*store.Lookup
	for _, l := range known.meta.Live(r.view.Load().now()) {
		lookups = append(lookups, r.store.Shards(known.meta.Spec.Hasher, l).Lookup(digests))
	}
	t, v, err := r.followLog(ctx, known, lookups)
	if err != nil {
		return nil, err
	}
	liveCount := len(v.Live(v.now()))
	if !slices.EqualFunc(v.Layers, known.meta.Layers, differOnlyByCheckpoints) || liveCount > len(lookups) || known.meta.Incomplete && !v.Incomplete {
		return nil, protocol.ErrSuperseded // the shards that were read do not answer for this state
	}
	if err := r.resendLostKeys(ctx); err != nil {
		return nil, err
	} else if r.journal.resendCount.Load() != resendCount {
		return nil, protocol.ErrSuperseded
	}
	clear(found)
	for _, lookup := range lookups[len(lookups)-liveCount:] {
		err = errors.Join(err, lookup.Answer(found))
		t.markFound(lookup.ID, digests, found)
	}
	switch {
	case err != nil && v.Version != known.meta.Version: // after a rollback, the shards rightly have older marks
		return nil, protocol.ErrSuperseded
	case err == nil && v.NeedsScan() && slices.Contains(found, false):
		return t, fault.New(fault.ErrIncomplete, "%q", r.store.Name)
	}
	return t, err
}

// differOnlyByCheckpoints reports whether a's shards and the log hold all that b's shards must.
func differOnlyByCheckpoints(a, b protocol.Layer) bool {
	a.Through = b.Through
	return a == b
}
