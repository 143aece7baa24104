package integration

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// failOverWithDataLoss kills master after it has acknowledged writes that its replica lacks.
func failOverWithDataLoss(t *testing.T, master, replica *redistest.Server, writers []*writer, callback func()) {
	resume := redistest.StopReplication(master, replica)
	for _, w := range writers {
		w.waitForProgress(t)
		w.waitForProgress(t)
	}
	callback()
	master.Kill()
	resume()
	redistest.WaitUntil(t, time.Minute, func() error {
		if !replica.IsMaster() {
			return fmt.Errorf("%s is not promoted", replica.Addr)
		}
		return nil
	})
}

func TestFailover_SentinelLosesLogTail(t *testing.T) {
	t.Parallel()
	sentinel := redistest.StartSentinel(t)
	runFaultUnderLoad(t, func() redis.UniversalClient { return sentinel.Client() }, func(writers []*writer) {
		failOverWithDataLoss(t, sentinel.Nodes[0], sentinel.Nodes[1], writers, func() {})
		// A later checkpoint could also carry the lost keys into the shards, but would not tell other replicas.
		waitUntil(t, "a repair", func() bool { return writers[0].replica.Status().Repairs+writers[1].replica.Status().Repairs > 0 })
	})
}

func TestFailover_ClusterLosesLogTail(t *testing.T) {
	t.Parallel()
	for _, failsLogNode := range []bool{true, false} {
		t.Run(fmt.Sprint("of the log's node: ", failsLogNode), func(t *testing.T) {
			t.Parallel()
			cluster := redistest.StartCluster(t, true)
			runFaultUnderLoad(t, func() redis.UniversalClient { return cluster.Client(false) }, func(writers []*writer) {
				victim := cluster.Owner(metaKey)
				for _, master := range cluster.Masters() {
					if !failsLogNode && master != cluster.Owner(metaKey) && len(listShardKeys(master)) > 0 {
						victim = master
					}
				}
				watermark := func() string {
					_, rest, _ := strings.Cut(expect.Must(cluster.Owner(metaKey).Do("hget", metaKey, "state").Text()), "watermark")
					return rest
				}
				failOverWithDataLoss(t, victim, cluster.ReplicaOf(victim), writers, func() {
					before := watermark()
					waitUntil(t, "a checkpoint to lose", func() bool { return watermark() != before })
				})
			})
		})
	}
}

func TestFailover_WaitForReplicasKeepsFlushedKeys(t *testing.T) {
	master, rdb := startParallelServer(t)
	replica := master.StartReplica()
	s := openShared(t, rdb, create, bloomsync.WaitForReplicas(1))
	keys := addAndFlush(t, s, "replicated", 100)

	replica.Signal("STOP")
	expect.OK(t, s.Add(ctx, "on the master alone"))
	expect.Error(t, s.Flush(newTimeoutContext(t, time.Second)), context.DeadlineExceeded)
	replica.Signal("CONT")
	expect.OK(t, s.Flush(ctx))

	master.Kill()
	replica.Do("replicaof", "no", "one")
	filtertest.AssertContainsAll(t, loadFilter(t, replica.Admin), keys, []string{"on the master alone"})
}

func TestFailover_KeysOnOldMasterSurviveRebuildOnNewMaster(t *testing.T) {
	oldMaster, _ := startParallelServer(t)
	promoted, proxy := redistest.Start(t), oldMaster.Proxy()
	a := openShared(t, proxy.Client(), create)
	deleted, rows := addAndFlush(t, a, "deleted", 1000), addAndFlush(t, a, "row", 1000)
	backUpKeys(oldMaster)(promoted)

	b := openShared(t, promoted.Client())
	expect.OK(t, b.Rebuild(ctx, newSource(rows), noGrace))
	late := addAndFlush(t, a, "late", 1000)
	proxy.MoveTo(promoted)
	waitForConvergence(t, promoted.Admin, slices.Concat(rows, late), a, b)
	waitForKeyRemoval(t, promoted.Admin, deleted)
}

func TestFailover_RollbackOfDigestWidthLosesNoKeys(t *testing.T) {
	server, rdb := startParallelServer(t)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, 1000, 0.01)))
	restoreOn, proxy, wide := backUpKeys(server), server.Proxy(), expect.Named("wide", 100)
	expect.OK(t, bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(wide, 1000, 1e-15)))
	newer := openShared(t, proxy.Client())
	proxy.Cut()
	restoreOn(server)
	newcomer := openShared(t, rdb)
	keys := addAndFlush(t, newcomer, "newcomer", 100)
	proxy.Heal()

	expect.Error(t, newer.Sync(ctx), bloomsync.ErrMismatch)
	found, err := newer.Test(keys[0])
	if expect.Error(t, err, bloomsync.ErrMismatch); !found {
		t.Error("the lookup does not fail open")
	}
	assertContainsAfterSync(t, newcomer, keys)
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), keys)
}

func TestFailover_RolledBackRebuildIsReapplied(t *testing.T) {
	server, rdb := startParallelServer(t)
	s := openShared(t, rdb, create)
	deleted, rows := addAndFlush(t, s, "deleted", 1000), addAndFlush(t, s, "row", 1000)
	restoreOn := backUpKeys(server)
	expect.OK(t, s.Rebuild(ctx, newSource(rows), noGrace))
	since := addAndFlush(t, s, "since", 1000)
	restoreOn(server)
	waitForConvergence(t, rdb, slices.Concat(rows, since), s)
	waitForKeyRemoval(t, rdb, deleted)
}

func TestFailover_RolledBackReplaceIsReappliedAfterSweep(t *testing.T) {
	server, rdb := startParallelServer(t)
	s := openShared(t, rdb, create)
	undo := prepareRollback(server, metaKey, logKey, "bloomsync:{f}:layers")
	next := expect.Named("next", 1000)
	expect.OK(t, bloomsync.Replace(ctx, rdb, name, filtertest.NewFilter(next, 5000, 0.01)))
	assertContainsAfterSync(t, s, next)
	undo()
	waitForConvergence(t, rdb, next, s)
	waitForShardCleanup(t, server)
}

// In a failover a client can meet the old master, restarted empty, before it finds the new one.
func TestFailover_LogIsRepairedAfterContactWithEmptyServer(t *testing.T) {
	t.Parallel()
	for description, reloading := range map[string]bool{"a restore": false, "an unfinished reload": true} {
		t.Run(description, func(t *testing.T) {
			server, rdb := startParallelServer(t)
			keys, client := expect.Named("saved", 100), server.Client()
			expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(keys, 1000, 0.01)))
			var detour, reading atomic.Bool
			if reloading {
				redistest.Intercept(t, client, func(cmd redis.Cmder) bool { return detour.Load() && isShardRead(cmd) }, func(func() error) error {
					reading.Store(true)
					return io.ErrUnexpectedEOF
				})
			}
			s := openShared(t, client)
			keys = append(keys, addAndFlush(t, s, "logged", 100)...)
			assertContainsAfterSync(t, s, keys)
			other := redistest.Start(t)
			backUpKeys(server)(other)
			other.Do("del", logKey)
			logLost := backUpKeys(other)
			if detour.Store(true); reloading {
				other.Do("flushall")
				expect.OK(t, bloomsync.Save(ctx, other.Client(), name, loadFilter(t, rdb)))
				backUpKeys(other)(server)
				waitUntil(t, "the reload to begin", reading.Load)
			} else {
				server.Do("flushall")
				waitForConvergence(t, rdb, keys, s)
			}
			logLost(server)
			detour.Store(false)
			waitForConvergence(t, rdb, keys, s)
		})
	}
}

// On a Cluster, the log's node can fail over while the shards' nodes keep the bits. Redis then lacks no key.
func TestFailover_BitsOfLostCommitReachOtherReplicas(t *testing.T) {
	server, rdb := startParallelServer(t)
	first, second, proxy := expect.Named("first", 100), expect.Named("second", 100), server.Proxy()
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(first, 1000, 0.01)))
	witness, other := openShared(t, rdb), openShared(t, proxy.Client())
	undo := prepareRollback(server, metaKey, logKey)
	proxy.Cut()
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(second, 1000, 0.01)))
	assertContainsAfterSync(t, witness, second)
	undo()
	proxy.Heal()
	waitForConvergence(t, rdb, slices.Concat(first, second), witness, other)
}

func TestFailover_RolledBackRepairIsRepeatedOnCluster(t *testing.T) {
	t.Parallel()
	cluster := redistest.StartCluster(t, false)
	rdb, node, keys := cluster.Client(false), cluster.Owner(metaKey), expect.Named("key", 1000)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(keys, multiShardCapacity, 0.01)))
	s, dump := openShared(t, cluster.Client(false)), node.Dump()
	node.Do("flushall")
	waitForConvergence(t, rdb, keys, s)
	waitUntil(t, "the repair to end", func() bool { return s.Status().Repairs > 0 })
	assertContainsAfterSync(t, s, keys)
	node.RestartFrom(dump)
	redistest.WaitUntil(t, recoveryTimeout, cluster.Ready)
	waitForConvergence(t, rdb, keys, s)
}

func TestWaitForReplicas_EveryKindOfWriteWaits(t *testing.T) {
	t.Parallel()
	succeed := func(context.Context) error { return nil }
	for kind, write := range map[string]func(context.Context, *shared, string) error{
		"Add": func(ctx context.Context, s *shared, key string) error {
			return errors.Join(s.Add(ctx, key), s.Flush(ctx))
		},
		"AddIfNew": func(ctx context.Context, s *shared, key string) error {
			if won, err := s.AddIfNew(ctx, key); !won {
				return cmp.Or(err, errors.New("a new key had no winner"))
			}
			return nil
		},
		"Insert": func(ctx context.Context, s *shared, key string) error {
			return bloomsync.NewGuard[string, int](s, nil).Insert(ctx, key, succeed)
		},
		"Rebuild": func(ctx context.Context, s *shared, key string) error {
			return s.Rebuild(ctx, newSource([]string{key}), noGrace)
		},
	} {
		for _, mirrored := range []bool{false, true} {
			t.Run(fmt.Sprint(kind, " mirrored=", mirrored), func(t *testing.T) {
				server, rdb := startParallelServer(t)
				opts := []bloomsync.OpenOption{bloomsync.CreateIfMissing(1000, 1e-9), bloomsync.WaitForReplicas(1)}
				if mirrored {
					opts = append(opts, bloomsync.Mirror())
				}
				s := openShared(t, rdb, opts...)
				writing, cancel := context.WithCancel(newTimeoutContext(t, recoveryTimeout))
				redistest.Before(t, rdb, redistest.Named("wait"), cancel)
				expect.Error(t, write(writing, s, "unreplicated"), context.Canceled)
				expect.Error(t, s.Flush(newTimeoutContext(t, 50*time.Millisecond)), context.DeadlineExceeded)
				server.StartReplica()
				expect.OK(t, write(ctx, s, "replicated"))
			})
		}
	}
}
