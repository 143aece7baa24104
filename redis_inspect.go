package bloomsync

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/store"
	"github.com/bloomsync/bloomsync/internal/transact"
)

// Info describes a filter in Redis.
type Info struct {
	// Stats is estimated from a sample of the shards. Each key in the log
	// counts as a new one.
	Stats
	// IntegerKeys says that the filter holds integers, not strings or bytes.
	IntegerKeys bool
	// Mirrored says that its writers checkpoint within a second; see [Mirror].
	Mirrored bool
	// Incomplete says that it waits for a scan of its source, and so cannot say "no".
	Incomplete bool
	// LastScan is the last scan of its source.
	LastScan Scan
	// Grace is how long a scan waits first; see [Grace].
	Grace time.Duration
	// Rebuilding says that a rebuild has begun and has not ended or been cleaned up.
	Rebuilding bool
	// TTL is the time left, or 0 if there is no deadline.
	TTL time.Duration
	// Shards is the number of Redis strings that hold the bits.
	Shards int
	// ShardsPerNode maps the address of each master to its shards, on Cluster only.
	ShardsPerNode map[string]int
	// LogEntries and LogBytes measure the log since the last checkpoint.
	LogEntries int
	LogBytes   uint64
	// Damage has one line for each Redis key that is missing or altered.
	Damage []string
}

// Inspect describes the filter called name, changing nothing. It checks the log
// and each shard's header. If it finds damage it returns both the Info and [ErrCorrupt].
func Inspect(ctx context.Context, rdb redis.UniversalClient, name string) (Info, error) {
	return inspect(ctx, rdb, name, store.Headers, nil)
}

// Verify is Inspect that reads every bit, as Load does, but keeps none.
func Verify(ctx context.Context, rdb redis.UniversalClient, name string, opts ...LoadOption) (Info, error) {
	return inspect(ctx, rdb, name, store.Everything, pipe.NewProgress(settingsOf(opts, LoadOption.applyLoad).progress))
}

func inspect(ctx context.Context, rdb redis.UniversalClient, name string, depth store.Depth, progress *pipe.Progress) (Info, error) {
	stored, err := store.Bind(rdb, name)
	if err != nil {
		return Info{}, err
	}
	r, err := transact.Inspect(ctx, stored, depth, progress)
	if err != nil {
		return Info{}, err
	}
	info := Info{
		Stats: Stats(r.Stats), IntegerKeys: r.Spec.Hash.Integers, Mirrored: r.Mirror, Incomplete: r.NeedsScan(),
		Rebuilding: r.Rebuild.Owner != "", ShardsPerNode: r.ShardsPerNode, LastScan: lastScan(r.Scans), Grace: r.Scans.Grace.Wait(),
	}
	if r.Deadline != 0 {
		info.TTL = time.UnixMilli(r.Deadline).Sub(r.Now.Redis)
	}
	for _, l := range r.Live(r.Now) {
		info.Shards += int(l.Shards)
	}
	for _, e := range r.Log {
		if e.State == nil {
			info.LogEntries++
			info.LogBytes += uint64(len(e.Digests))
		}
	}
	for _, damage := range r.Damage {
		info.Damage = append(info.Damage, damage.Error())
	}
	switch len(r.Damage) {
	case 0:
		return info, nil
	case 1:
		return info, r.Damage[0]
	}
	return info, fmt.Errorf("%w (and %d more)", r.Damage[0], len(r.Damage)-1)
}

// Replica is one live [Shared], in any process.
type Replica struct {
	Host string
	PID  int
	// Lag and Backlog are those of its [Status].
	Lag     time.Duration
	Backlog int
	// Stale says that it fails open.
	Stale bool
}

// Replicas asks the live replicas of the filter called name how they are, over
// Pub/Sub, and returns them with the longest lag first. It waits for up to a second.
// silent is the clients that listen but have not answered, because they are frozen,
// on the first release, or may not publish; on Cluster it counts only one node's.
// A replica that is cut off from Redis does not show at all.
func Replicas(ctx context.Context, rdb redis.UniversalClient, name string) (replicas []Replica, silent int, err error) {
	stored, err := store.Bind(rdb, name)
	if err != nil {
		return nil, 0, err
	}
	answers, silent, err := stored.CallRoll(ctx)
	for _, answer := range answers {
		replicas = append(replicas, Replica(answer))
	}
	slices.SortFunc(replicas, func(a, b Replica) int { return cmp.Compare(b.Lag, a.Lag) })
	return replicas, silent, err
}

// List returns the sorted names of all filters. It SCANs every master's keys.
func List(ctx context.Context, rdb redis.UniversalClient) ([]string, error) {
	return store.List(ctx, rdb)
}
