package integration

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

const (
	name       = "f"
	metaKey    = "bloomsync:{f}:meta"
	logKey     = "bloomsync:{f}:log"
	recentKeys = "bloomsync:{f}:recent*"
	// multiShardCapacity is a capacity that takes 11 shards at 1%.
	multiShardCapacity = 2_000_000
	// recoveryTimeout bounds the time from Redis's return until the filter has converged.
	recoveryTimeout = 15 * time.Second
)

var (
	ctx    = context.Background()
	create = bloomsync.CreateIfMissing(multiShardCapacity, 0.01)
)

type shared = bloomsync.Shared[string]

// startParallelServer marks t as parallel and starts a server for it.
func startParallelServer(t *testing.T) (*redistest.Server, *redis.Client) {
	t.Parallel()
	server := redistest.Start(t)
	return server, server.Client()
}

// startSerialServer is for tests with real deadlines or windows, which the load of
// the parallel ones could make late.
func startSerialServer(t *testing.T) (*redistest.Server, *redis.Client) {
	server := redistest.Start(t)
	return server, server.Client()
}

func newTimeoutContext(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(ctx, d)
	t.Cleanup(cancel)
	return ctx
}

func closeOnCleanup(t *testing.T, s *shared, err error) *shared {
	t.Helper()
	expect.OK(t, err)
	t.Cleanup(func() { _ = s.Close(ctx) })
	return s
}

func openShared(t *testing.T, rdb redis.UniversalClient, opts ...bloomsync.OpenOption) *shared {
	t.Helper()
	s, err := bloomsync.Open[string](ctx, rdb, name, opts...)
	return closeOnCleanup(t, s, err)
}

func openRemote(t *testing.T, rdb redis.UniversalClient, opts ...bloomsync.RemoteOption) *bloomsync.Remote[string] {
	t.Helper()
	r, err := bloomsync.OpenRemote[string](ctx, rdb, name, opts...)
	expect.OK(t, err)
	t.Cleanup(func() { _ = r.Close(ctx) })
	return r
}

func loadFilter(t *testing.T, rdb redis.UniversalClient) *bloomsync.Filter[string] {
	t.Helper()
	f, err := bloomsync.Load[string](ctx, rdb, name)
	expect.OK(t, err)
	return f
}

func getLoadError(rdb redis.UniversalClient) error {
	return expect.ErrorOf(bloomsync.Load[string](ctx, rdb, name))
}

// addAndFlush adds new keys, flushes them and returns them.
func addAndFlush(t *testing.T, s *shared, prefix string, n int) []string {
	t.Helper()
	keys := expect.Named(prefix, n)
	expect.OK(t, s.AddBatch(ctx, keys))
	expect.OK(t, s.Flush(newTimeoutContext(t, time.Minute)))
	return keys
}

func checkAllFound(keys []string, found []bool, err error) error {
	if i := slices.Index(found, false); i >= 0 {
		return fmt.Errorf("%s and %d more are absent", keys[i], len(found)-expect.CountTrue(found)-1)
	}
	return err
}

// checkContainsAll returns an error unless s has all keys and its Status().Doubt is nil.
func checkContainsAll(s *shared, lists ...[]string) error {
	keys := slices.Concat(lists...)
	found := make([]bool, len(keys))
	if err := checkAllFound(keys, found, s.TestBatch(keys, found)); err != nil {
		return err
	}
	return s.Status().Doubt
}

func checkRemoteContainsAll(r *bloomsync.Remote[string], lists ...[]string) error {
	keys := slices.Concat(lists...)
	found := make([]bool, len(keys))
	return checkAllFound(keys, found, r.TestBatch(ctx, keys, found))
}

func assertContainsAfterSync(t *testing.T, s *shared, lists ...[]string) {
	t.Helper()
	expect.OK(t, s.Sync(newTimeoutContext(t, time.Minute)))
	expect.OK(t, checkContainsAll(s, lists...))
}

func assertAbsentAfterSync(t *testing.T, s *shared, keys []string) {
	t.Helper()
	expect.OK(t, s.Sync(newTimeoutContext(t, time.Minute)))
	filtertest.AssertContainsNone(t, expect.Must(s.Filter()), keys)
}

// waitForConvergence waits, making no call on the replicas that could help them, until
// Redis and each of them has all keys.
func waitForConvergence(t *testing.T, rdb redis.UniversalClient, keys []string, replicas ...*shared) {
	t.Helper()
	redistest.WaitUntil(t, recoveryTimeout, func() error {
		// Inspect, unlike Load, does not call for a repair.
		if _, err := bloomsync.Inspect(ctx, rdb, name); err != nil {
			return err
		}
		f, err := bloomsync.Load[string](ctx, rdb, name)
		if err != nil {
			return err
		}
		if n := filtertest.CountPresent(f, keys); n != len(keys) {
			return fmt.Errorf("Redis lacks %d keys", len(keys)-n)
		}
		for i, s := range replicas {
			if err := checkContainsAll(s, keys); err != nil {
				return fmt.Errorf("replica %d: %w; %+v", i, err, s.Status())
			}
		}
		return nil
	})
}

func waitUntil(t *testing.T, description string, done func() bool) {
	t.Helper()
	redistest.WaitUntil(t, recoveryTimeout, func() error {
		if !done() {
			return fmt.Errorf("timed out waiting for %s", description)
		}
		return nil
	})
}

// waitForCheckpoint waits until the shards hold everything.
func waitForCheckpoint(t *testing.T, rdb redis.UniversalClient) {
	t.Helper()
	waitUntil(t, "a checkpoint", func() bool {
		info, err := bloomsync.Inspect(ctx, rdb, name)
		return err == nil && info.LogEntries == 0
	})
}

func listShardKeys(server *redistest.Server) []string {
	return slices.Sorted(slices.Values(server.Keys("bloomsync:f:*")))
}

// waitForShardCleanup waits until the only shards are those of the filter.
func waitForShardCleanup(t *testing.T, server *redistest.Server) {
	t.Helper()
	waitUntil(t, "old shards to go", func() bool {
		info, _ := bloomsync.Inspect(ctx, server.Admin, name) // a deleted filter has none
		return len(listShardKeys(server)) == info.Shards
	})
}

// isScript tells the scripts apart by their first key and number of keys.
func isScript(firstKey string, keys, minArgs int) redistest.Match {
	return func(cmd redis.Cmder) bool {
		args := cmd.Args()
		return strings.HasPrefix(cmd.Name(), "eval") && len(args) >= 3+keys+minArgs &&
			args[2] == keys && strings.HasPrefix(fmt.Sprint(args[3]), firstKey)
	}
}

var (
	isAppend     = isScript(metaKey, 4, 11)
	isCommit     = isScript(metaKey, 6, 14)
	isShardMerge = isScript("bloomsync:f:", 2, 0)
	// An audit reads headers, whenever its timer says.
	isShardRead = redistest.Match(func(cmd redis.Cmder) bool { return cmd.Name() == "getrange" && cmd.Args()[3] != int64(63) })
)

// writer adds and flushes keys in the background, and records those acknowledged.
type writer struct {
	replica *shared
	stop    context.CancelFunc
	done    sync.WaitGroup
	mu      sync.Mutex
	keys    []string
}

func startWriter(t *testing.T, s *shared, prefix string, batch int) *writer {
	running, stop := context.WithCancel(ctx)
	w := &writer{replica: s, stop: stop}
	t.Cleanup(func() { w.finish() })
	w.done.Go(func() {
		for i := 0; running.Err() == nil; i++ {
			keys := expect.Named(fmt.Sprint(prefix, i), batch)
			if s.AddBatch(running, keys) == nil && s.Flush(running) == nil {
				w.mu.Lock()
				w.keys = append(w.keys, keys...)
				w.mu.Unlock()
			}
			time.Sleep(5 * time.Millisecond)
		}
	})
	return w
}

func (w *writer) acknowledged() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clip(w.keys)
}

// waitForProgress waits for a further acknowledgement.
func (w *writer) waitForProgress(t *testing.T) {
	t.Helper()
	before := len(w.acknowledged())
	waitUntil(t, "the writer", func() bool { return len(w.acknowledged()) > before })
}

func (w *writer) finish() []string {
	w.stop()
	w.done.Wait()
	return w.acknowledged()
}

// pause blocks the round trips that match, until release is called.
type pause struct {
	reached, released chan struct{}
	release           func()
}

func pauseAt(t *testing.T, rdb redis.UniversalClient, match redistest.Match) *pause {
	p := &pause{reached: make(chan struct{}), released: make(chan struct{})}
	p.release = sync.OnceFunc(func() { close(p.released) })
	t.Cleanup(p.release)
	reach := sync.OnceFunc(func() { close(p.reached) })
	redistest.Before(t, rdb, match, func() {
		reach()
		<-p.released
	})
	return p
}

func (p *pause) await(t *testing.T) {
	t.Helper()
	select {
	case <-p.reached:
	case <-time.After(2 * recoveryTimeout):
		t.Fatal("timed out waiting for a matching round trip")
	}
}

// runInBackground returns a function that waits for run's error.
func runInBackground(run func() error) func() error {
	result := make(chan error, 1)
	go func() { result <- run() }()
	return sync.OnceValue(func() error { return <-result })
}

var (
	noGrace     = bloomsync.Grace(0)
	errDatabase = errors.New("the database is down")
)

func newSource(keys []string) bloomsync.Source[string] {
	return func(_ context.Context, add func(string)) error {
		for _, key := range keys {
			add(key)
		}
		return nil
	}
}

func openFrom(t *testing.T, rdb redis.UniversalClient, src bloomsync.Source[string], opts ...bloomsync.OpenOption) *shared {
	t.Helper()
	s, err := bloomsync.OpenFrom(ctx, rdb, name, src, opts...)
	return closeOnCleanup(t, s, err)
}

func inspectFilter(rdb redis.UniversalClient) bloomsync.Info {
	return expect.Must(bloomsync.Inspect(ctx, rdb, name))
}

// backUpKeys returns a function that gives a server the keys that this one has now, and no others.
func backUpKeys(server *redistest.Server) (restoreOn func(*redistest.Server)) {
	dumps := map[string]string{}
	for _, key := range server.Keys("bloomsync:*") {
		if dump, err := server.Admin.Dump(ctx, key).Result(); err == nil { // a lease may have ended
			dumps[key] = dump
		}
	}
	return func(target *redistest.Server) {
		expect.Must(target.Admin.TxPipelined(ctx, func(tx redis.Pipeliner) error {
			tx.FlushAll(ctx)
			for key, dump := range dumps {
				tx.Restore(ctx, key, 0, dump)
			}
			return nil
		}))
	}
}

// prepareRollback returns a function that puts keys back as they are now, as a
// failover to a replica that is behind does.
func prepareRollback(server *redistest.Server, keys ...string) func() {
	dumps := make([]string, len(keys))
	for i, key := range keys {
		dumps[i] = expect.Must(server.Do("dump", key).Text())
	}
	return func() {
		expect.Must(server.Admin.TxPipelined(ctx, func(tx redis.Pipeliner) error {
			for i, key := range keys {
				tx.RestoreReplace(ctx, key, 0, dumps[i])
			}
			return nil
		}))
	}
}

// forceCheckpoint writes enough repeats of a key to make s checkpoint.
func forceCheckpoint(t *testing.T, s *shared) {
	t.Helper()
	before := s.Status().Checkpoints
	expect.OK(t, s.AddBatch(ctx, slices.Repeat([]string{"filler"}, 540_000)))
	waitUntil(t, "a forced checkpoint", func() bool { return s.Status().Checkpoints > before })
}

func waitForKeyRemoval(t *testing.T, rdb redis.UniversalClient, keys []string) {
	t.Helper()
	redistest.WaitUntil(t, recoveryTimeout, func() error {
		f, err := bloomsync.Load[string](ctx, rdb, name)
		if err != nil {
			return err
		}
		return filtertest.CheckContainsNone(f, keys)
	})
}
