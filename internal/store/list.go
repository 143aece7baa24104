package store

import (
	"cmp"
	"context"
	"net/url"
	"slices"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/protocol"
)

// List returns the sorted names of all filters. It scans the whole keyspace.
func List(ctx context.Context, rdb redis.UniversalClient) ([]string, error) {
	client, err := pipe.Check(rdb)
	if err != nil {
		return nil, err
	}
	const prefix, suffix = pipe.KeyPrefix + "{", "}:meta"
	var (
		mu    sync.Mutex
		names []string
	)
	scan := func(ctx context.Context, node redis.Cmdable) error {
		keys := node.Scan(ctx, 0, prefix+"*"+suffix, 1000).Iterator()
		for key := range keys.Vals(ctx) {
			name, _ := url.PathUnescape(key[len(prefix) : len(key)-len(suffix)])
			f, err := Bind(rdb, name)
			if err != nil {
				continue // not a key of ours
			}
			if m, _, err := f.Read(ctx); err != nil && !fault.IsAny(err, fault.ErrVersion, fault.ErrCorrupt) {
				return err
			} else if !m.Vacant() {
				mu.Lock()
				names = append(names, name)
				mu.Unlock()
			}
		}
		return keys.Err()
	}
	err = pipe.Interruptibly(ctx, func() error {
		if client.Cluster == nil {
			return cmp.Or(client.Read(ctx, func(*pipe.Batch) {}), scan(ctx, rdb)) // which refuses a Redis replica
		}
		return client.Cluster.ForEachMaster(ctx, func(ctx context.Context, node *redis.Client) error { return scan(ctx, node) })
	})
	if err != nil {
		return nil, err
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}

// ShardsPerNode counts the shards of layers on each master of a Cluster. Elsewhere it returns nil.
func (f *Filter) ShardsPerNode(ctx context.Context, layers []protocol.Layer) (map[string]int, error) {
	if f.Client.Cluster == nil {
		return nil, nil
	}
	counts := map[string]int{}
	for _, l := range layers {
		for shard := range int(l.Shards) {
			node, err := f.Client.Cluster.MasterForKey(ctx, f.shardKey(l.ID, shard))
			if err != nil {
				return nil, err
			}
			counts[node.Options().Addr]++
		}
	}
	return counts, nil
}
