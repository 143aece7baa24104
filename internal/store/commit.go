package store

import (
	"context"
	"encoding/json"
	"slices"
	"strconv"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/protocol"
)

// Commit swaps the state as c says, once its writes are done. It returns false if c's Base is out of date.
func (f *Filter) Commit(ctx context.Context, c *protocol.Change) (done bool, err error) {
	state, err := json.Marshal(c.Next)
	if err != nil {
		return false, err
	}
	optional := func(p protocol.Position) string {
		if p == (protocol.Position{}) {
			return ""
		}
		return p.String()
	}
	var head, expiryUntil string
	if c.AtHead {
		head = c.Base.Head.String()
	}
	if write, remove := c.Expiry(); write {
		expiryUntil = strconv.FormatInt(c.Next.Deadline+protocol.TombstoneLife.Milliseconds(), 10)
	} else if remove {
		expiryUntil = "0"
	}
	var uploads []any
	for _, l := range c.NewLayers() {
		uploads = append(uploads, l.ID)
	}
	args := []any{
		c.Base.Version.String(), head, optional(c.Anchor), f.newToken(), int64(c.Now.Stamp), state,
		string(c.Log), optional(c.TrimBelow), c.Next.Deadline, expiryUntil, f.Bell(), string(c.Recent), c.RecentUntil, c.Base.Expiry.Text, c.Next.FormatVersion(), len(uploads),
	}
	cmd := f.Client.Eval(ctx, commitScript, f.metaAndLog(f.key("layers"), f.key("expiry"), f.key(newerRecent), f.key(olderRecent)), slices.Concat(args, uploads, idsAndShards(c.Retired))...)
	_, verdict, err := f.scriptedMeta(cmd, &c.Base)
	switch verdict {
	case "swept":
		return false, c.Base.Fail(fault.ErrInterrupted, "Redis lost track of the upload before it was committed")
	case "unanchored":
		return false, protocol.ErrSuperseded
	}
	return verdict == "done", err
}

// SetDeadline gives the shards of l a deadline in Unix ms, or with 0 none.
func (f *Filter) SetDeadline(ctx context.Context, l protocol.Layer, deadline int64) error {
	return inTrips(ctx, f.Client.Run, int(l.Shards), func(b *pipe.Batch, shard int) {
		if deadline == 0 {
			b.Persist(ctx, f.shardKey(l.ID, shard))
		} else {
			b.Do(ctx, "pexpireat", f.shardKey(l.ID, shard), deadline)
		}
	})
}

// ExtendDeadline is SetDeadline that never brings a shard's deadline forward.
func (f *Filter) ExtendDeadline(ctx context.Context, l protocol.Layer, deadline int64, now protocol.Moment) error {
	if deadline == 0 {
		return f.SetDeadline(ctx, l, 0)
	}
	return inTrips(ctx, f.Client.Run, int(l.Shards), func(b *pipe.Batch, shard int) {
		b.Script(extendScript, []string{f.shardKey(l.ID, shard)}, deadline, deadline-now.Redis.UnixMilli())
	})
}
