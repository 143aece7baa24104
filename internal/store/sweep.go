package store

import (
	"context"
	"strconv"
	"time"

	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
)

// UploadLease is how long after its writer's last sign of life an upload is swept.
const UploadLease = time.Minute

// maxShards is above that of any filter, and bounds the work that an altered list can cause.
const maxShards = 2 << 40 / (probe.MaxShardLines * probe.LineBytes)

// Stage lists a layer before its first shard is written, so that it can be swept
// if it is never committed. now is by Redis's clock.
func (f *Filter) Stage(ctx context.Context, l protocol.Layer, now time.Time, deadline int64) error {
	return f.Client.Eval(ctx, stageScript, []string{f.key("layers")}, l.ID, l.Shards, now.Add(UploadLease).UnixMicro(), deadline).Err()
}

// Restage renews the listing of a layer.
func (f *Filter) Restage(ctx context.Context, l protocol.Layer, now time.Time) error {
	return f.Client.Eval(ctx, stageScript, []string{f.key("layers")}, l.ID, "", now.Add(UploadLease).UnixMicro(), 0).Err()
}

func idsAndShards(layers []protocol.Layer) (args []any) {
	for _, l := range layers {
		args = append(args, l.ID, l.Shards)
	}
	return args
}

// Sweep deletes the shards of retired layers, abandoned uploads, and givenUp.
// It never touches a layer that the state names.
func (f *Filter) Sweep(ctx context.Context, now protocol.Moment, givenUp ...protocol.Layer) error {
	args := append([]any{now.Redis.UnixMicro()}, idsAndShards(givenUp)...)
	garbage, err := f.Client.Eval(ctx, sweepScript, f.metaAndLog(f.key("layers")), args...).StringSlice()
	for ; err == nil && len(garbage) >= 2; garbage = garbage[2:] {
		id := garbage[0]
		shards, _ := strconv.Atoi(garbage[1]) // the script has matched digits
		err = inTrips(ctx, f.Client.Run, min(shards, maxShards), func(b *pipe.Batch, shard int) { b.Unlink(ctx, f.shardKey(id, shard)) })
		if err == nil {
			err = f.Client.Do(ctx, "hdel", f.key("layers"), id).Err()
		}
	}
	return err
}
