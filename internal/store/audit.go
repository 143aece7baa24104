package store

import (
	"context"
	"math/rand/v2"
	"reflect"
	"slices"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/protocol"
)

// Damage maps shards to what is wrong with them.
type Damage map[int]error

// Depth is how hard Audit looks.
type Depth int

// The depths.
const (
	// Glance reads some headers, and the rest only if a shard is missing. That
	// is enough on one server, where shards cannot roll back apart from the log.
	Glance Depth = iota
	Headers
	Everything
)

const (
	// glanceShards is how many headers Glance reads.
	glanceShards = 12
	// tinyShard is the size up to which one command for all of a shard costs less than two for its header and length.
	tinyShard = 32 << 10
)

// toAudit returns the shards whose headers to read.
func (s Shards) toAudit(ctx context.Context, depth Depth) ([]int, error) {
	shards := protocol.AllShards(s.Geometry)
	if depth != Glance || s.filter.Client.Cluster != nil || len(shards) <= glanceShards {
		return shards, nil
	}
	// One key to a command: the server may be a Cluster of one shard.
	touched := make([]*redis.IntCmd, len(shards))
	err := inTrips(ctx, s.filter.Client.Run, len(shards), func(b *pipe.Batch, shard int) { touched[shard] = b.Touch(ctx, s.key(shard)) })
	if err != nil || slices.ContainsFunc(touched, func(cmd *redis.IntCmd) bool { return cmd.Val() == 0 }) {
		return shards, err
	}
	rand.Shuffle(len(shards), reflect.Swapper(shards))
	return shards[:glanceShards], nil
}

type damageSink struct {
	sync.Mutex
	found Damage
}

func (d *damageSink) Take(shard int, _ []byte, _ protocol.ShardVersion, damage error) {
	if damage != nil {
		d.Lock()
		defer d.Unlock()
		d.found[shard] = damage
	}
}

// Audit looks for damage.
func (s Shards) Audit(ctx context.Context, depth Depth, progress *pipe.Progress) (Damage, error) {
	sink := &damageSink{found: Damage{}}
	if depth == Everything {
		return sink.found, s.Read(ctx, protocol.AllShards(s.Geometry), sink, progress)
	}
	shards, err := s.toAudit(ctx, depth)
	if err != nil {
		return nil, err
	}
	values, lengths := make([]*redis.StringCmd, len(shards)), make([]*redis.IntCmd, len(shards))
	err = inTrips(ctx, s.filter.auditSender(), len(shards), func(b *pipe.Batch, i int) {
		if depth == Glance && s.length() <= tinyShard {
			values[i] = b.GetRange(ctx, s.key(shards[i]), 0, int64(s.length()))
		} else {
			values[i], lengths[i] = s.queueHeader(ctx, b, shards[i]), b.StrLen(ctx, s.key(shards[i]))
		}
	})
	for i := 0; i < len(shards) && err == nil; i++ {
		value, _ := values[i].Bytes() // another type reads as missing
		_, damage := s.checkValue(shards[i], value)
		if lengths[i] != nil {
			damage = s.checkHeader(shards[i], value, int(lengths[i].Val()))
		}
		sink.Take(shards[i], nil, protocol.ShardVersion{}, damage)
	}
	return sink.found, err
}

// auditSender spares a single server the check of its role: an audit decides no "no".
func (f *Filter) auditSender() func(context.Context, func(*pipe.Batch)) error {
	if f.Client.Cluster == nil {
		return f.Client.Run
	}
	return f.Client.Read
}

// HasLog reports whether the log has any entry.
func (f *Filter) HasLog(ctx context.Context) (bool, error) {
	var length *redis.IntCmd
	if err := f.auditSender()(ctx, func(b *pipe.Batch) { length = b.XLen(ctx, f.key("log")) }); err != nil {
		return false, err
	}
	return length.Val() > 0, nil
}
