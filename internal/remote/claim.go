package remote

import (
	"context"
	"errors"
	"slices"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/retry"
	"github.com/bloomsync/bloomsync/internal/store"
)

// Claim is AddIfNew. As for a replica, a key is new if the filter lacks it just before the entry that claims it.
func (r *Filter) Claim(ctx context.Context, keys probe.Keys, won []bool) error {
	results := make([]result, keys.Len)
	isMerged, isAbandoned, err := r.claims.run(ctx, keys, results, r.claimKeys)
	if isAbandoned {
		return errors.Join(err, fault.ErrUndecided)
	}
	if first := slices.Index(results, pending); first >= 0 && isMerged && r.mayBeOfOtherCall(err) {
		err = r.claimKeys(ctx, keys.From(first), results[first:])
	}
	for i, result := range results {
		won[i] = result == absent
	}
	switch hasUndecided := slices.Contains(results, undecided); {
	case hasUndecided && err == nil:
		return protocol.ErrUndecided
	case hasUndecided:
		return errors.Join(err, context.Cause(ctx), fault.ErrUndecided)
	case slices.Contains(results, pending):
		return err
	}
	return nil
}

func (r *Filter) claimKeys(ctx context.Context, keys probe.Keys, results []result) error {
	return r.writeInParts(ctx, keys.Len, func(v *view, room protocol.Room, first int) (int, error) {
		part := keys.From(first)
		part.Len = min(part.Len, room.Keys, maxLookupKeys)
		if err := r.tryClaim(ctx, v, room, part, results[first:][:part.Len]); err != nil || results[first] == pending {
			return 0, err
		}
		return part.Len, nil
	})
}

// tryClaim leaves results pending if it has certainly appended nothing.
func (r *Filter) tryClaim(ctx context.Context, v *view, room protocol.Room, keys probe.Keys, results []result) error {
	// The lines are read first, so that they cannot hold this claim's own bits.
	found := make([]bool, keys.Len)
	t, err := r.lookUp(ctx, keys, found)
	if err != nil || !hasSameTop(&v.Meta, &t.meta) || t.meta.Cutoff != v.Cutoff || t.meta.NeedsDeclaration(r.grace) {
		return err
	}
	digests := v.Spec.Append(nil, keys)
	request := protocol.Request{Known: t.meta, Append: r.newAppend(v, room, digests), Follow: t.getFollow()}
	request.Append.Tag, request.Append.Once = store.NewID(), true
	reply, mayBeAppended, err := r.appendClaim(ctx, request)
	if !mayBeAppended {
		return err
	}
	for i := range results {
		results[i] = undecided
	}
	if err != nil {
		return err
	}
	entries, err := r.readToHead(ctx, t.cursor, reply)
	ownIndex := slices.IndexFunc(entries, func(e protocol.Entry) bool { return e.Tag == request.Append.Tag })
	switch {
	case ownIndex >= 0:
		err = r.waitForReplicas(ctx, entries[ownIndex].At)
	case err == nil:
		clear(results) // Redis has refused a repeat, so it refuses the earlier attempts too, however late they arrive
		return nil
	}
	if err == nil {
		decideClaims(digests, found, entries[:ownIndex], v.Spec.Hasher, results)
	} else if !errors.Is(err, protocol.ErrSuperseded) {
		return err
	}
	return nil
}

// maxClaimAttempts is go-redis's default for other commands.
const maxClaimAttempts = 4

// appendClaim repeats the request itself, because go-redis would hide whether an earlier attempt has run.
func (r *Filter) appendClaim(ctx context.Context, request protocol.Request) (reply protocol.Reply, mayBeAppended bool, err error) {
	attemptCount := 0
	isRetryable := func(err error) bool {
		return attemptCount < maxClaimAttempts && !protocol.AboutData(err) && pipe.Outage(err)
	}
	err = retry.Run(ctx, protocol.NoProgressTimeout, isRetryable, func() (err error) {
		attemptCount++
		reply, err = r.appendEntry(ctx, request)
		isRefused := reply.NotAppended || reply.Meta.Health != "" && !reply.Appended
		mayBeAppended = mayBeAppended || !isRefused
		return err
	})
	return reply, mayBeAppended, err
}

// decideClaims finds each digest absent unless it was found, is in an earlier entry, or is a repeat within digests.
func decideClaims(digests []probe.Digest, found []bool, earlier []protocol.Entry, hasher probe.Hasher, results []result) {
	firstIndex := make(map[probe.Digest]int, len(digests))
	for i, d := range slices.Backward(digests) {
		results[i] = present
		if !found[i] {
			firstIndex[d] = i
		}
	}
	var logged []probe.Digest
	for _, e := range earlier {
		logged = hasher.Unpack(logged[:0], e.Digests)
		for _, d := range logged {
			delete(firstIndex, d)
		}
	}
	for _, i := range firstIndex {
		results[i] = absent
	}
}
