package integration

import (
	"context"
	"errors"
	"io"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/bitmap"
	"github.com/bloomsync/bloomsync/group"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
	"github.com/bloomsync/bloomsync/redisbloom"
)

type traced struct{ redis.UniversalClient }

// decorated embeds a client of one kind, and keeps another for its own use.
type decorated struct {
	cache *redis.Client
	*traced
}

// newReadCalls has a call of each kind that could answer "no".
func newReadCalls(ctx context.Context, rdb redis.UniversalClient) map[string]func() error {
	return map[string]func() error{
		"Load":       func() error { return expect.ErrorOf(bloomsync.Load[string](ctx, rdb, name)) },
		"Inspect":    func() error { return expect.ErrorOf(bloomsync.Inspect(ctx, rdb, name)) },
		"List":       func() error { return expect.ErrorOf(bloomsync.List(ctx, rdb)) },
		"Open":       func() error { return expect.ErrorOf(bloomsync.Open[string](ctx, rdb, name, bloomsync.ReadOnly())) },
		"OpenFrom":   func() error { return expect.ErrorOf(bloomsync.OpenFrom(ctx, rdb, name, newSource(nil))) },
		"OpenRemote": func() error { return expect.ErrorOf(bloomsync.OpenRemote[string](ctx, rdb, name)) },
		"group.Test": func() error {
			g, err := group.New[string](rdb, "seen", 100, 0.01)
			if err == nil {
				_, err = g.Test(ctx, "ann", "key")
			}
			return err
		},
		"bitmap.Load":     func() error { return expect.ErrorOf(bitmap.Load(ctx, rdb, "online:1", 0)) },
		"bitmap.Open":     func() error { return expect.ErrorOf(bitmap.Open(ctx, rdb, "online:1", 100)) },
		"redisbloom.Open": func() error { return expect.ErrorOf(redisbloom.Open[string](ctx, rdb, "bf")) },
	}
}

func TestClient_RingIsRejectedEvenIfWrapped(t *testing.T) {
	server, rdb := startParallelServer(t)
	ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"one": server.Addr}})
	defer func() { expect.OK(t, ring.Close()) }()
	for _, client := range []redis.UniversalClient{
		ring, traced{ring}, &traced{traced{ring}}, decorated{rdb, &traced{ring}}, struct{ *redis.Ring }{ring},
		nil, (*redis.Client)(nil), traced{}, decorated{},
	} {
		expect.Error(t, bloomsync.Save(ctx, client, name, filtertest.NewFilter(nil, 10, 0.01)), bloomsync.ErrInvalid)
		for description, read := range newReadCalls(ctx, client) {
			if err := read(); !errors.Is(err, bloomsync.ErrInvalid) {
				t.Errorf("%s on %T returned %v", description, client, err)
			}
		}
	}
	keys := addAndFlush(t, openShared(t, traced{rdb}, create), "key", 10)
	assertContainsAfterSync(t, openShared(t, decorated{nil, &traced{rdb}}), keys)
}

func TestClient_RedisReplicaIsRejectedInEveryPackage(t *testing.T) {
	master, rdb := startParallelServer(t)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, 100, 0.01), bloomsync.Mirror()))
	replica := master.StartReplica()
	grantDocumentedACL(replica, "reader")
	for _, options := range []*redis.Options{{}, {Protocol: 2}, {Username: "reader", Password: "password"}} {
		options.Addr = replica.Addr
		for description, read := range newReadCalls(ctx, redistest.NewClient(t, options)) {
			if err := read(); !redis.HasErrorPrefix(err, "READONLY") {
				t.Errorf("%s returned %v", description, err)
			}
		}
	}
}

func TestClient_DemotedMasterFailsOpen(t *testing.T) {
	server, rdb := startParallelServer(t)
	remote, s := openRemote(t, rdb, create), openShared(t, rdb, bloomsync.ReadOnly())
	server.Do("replicaof", "127.0.0.1", redistest.Start(t, "requirepass unknown").Port()) // so it keeps its data
	for _, test := range []func(context.Context, string) (bool, error){remote.Test, s.TestFresh} {
		if found, err := test(ctx, "key"); !found || !redis.HasErrorPrefix(err, "READONLY") {
			t.Errorf("got %v, %v", found, err)
		}
	}
}

func TestClient_ReadOnlyClusterReadsMastersOnRetry(t *testing.T) {
	t.Parallel()
	cluster := redistest.StartCluster(t, true)
	var (
		breaking atomic.Bool
		broken   atomic.Int32
		addrs    []string
	)
	for _, node := range cluster.Nodes {
		addrs = append(addrs, node.Addr)
	}
	rdb := redis.NewClusterClient(&redis.ClusterOptions{Addrs: addrs, ReadOnly: true, Dialer: redistest.BreakingDialer(func(request []byte) bool {
		// The first attempt of each part that reads bits loses its connection.
		return breaking.Load() && redistest.Holds(request, "getrange") && broken.Add(1)%2 == 1
	})})
	t.Cleanup(func() { expect.OK(t, rdb.Close()) })
	remote := openRemote(t, traced{rdb}, create)
	for _, master := range cluster.Masters() {
		redistest.StopReplication(master, cluster.ReplicaOf(master))
	}
	keys, saved := expect.Named("key", 30), expect.Named("saved", 200)
	expect.OK(t, remote.AddBatch(ctx, keys))
	breaking.Store(true)
	for _, key := range keys {
		if !expect.Must(remote.Test(ctx, key)) {
			t.Fatalf("%s is absent", key)
		}
	}
	if breaking.Store(false); int(broken.Load()) < len(keys) {
		t.Errorf("only %d attempts were broken", broken.Load())
	}
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(saved, multiShardCapacity, 0.01)))
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), keys, saved)
	assertContainsAfterSync(t, openShared(t, rdb), keys, saved)
}

func TestClient_PlainClientOnSingleShardCluster(t *testing.T) {
	t.Parallel()
	server := redistest.StartClusterOfOne(t)
	rdb := server.Client()
	keys := expect.Named("key", 1000)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(keys, 2*multiShardCapacity, 0.01), bloomsync.TTL(time.Hour)))
	s := openShared(t, rdb)
	server.Do("del", listShardKeys(server)[0])
	waitForConvergence(t, rdb, keys, s)
	if status := s.Status(); status.Errors > 0 {
		t.Errorf("%+v", status)
	}
	expect.OK(t, bloomsync.Delete(ctx, rdb, name))
}

func TestAllowOffline_ReturnsAuthenticationErrors(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	server.Do("acl", "setuser", "nobody", "on", ">right", "+@connection")
	server.Configure("requirepass", "right")
	for _, options := range []*redis.Options{{}, {Password: "wrong"}, {Username: "nobody", Password: "right"}, {Password: "right", DB: 99}} {
		options.Addr = server.Addr
		rdb := redistest.NewClient(t, options)
		for _, err := range []error{
			expect.ErrorOf(bloomsync.Open[string](ctx, rdb, name, create, bloomsync.AllowOffline())),
			expect.ErrorOf(bloomsync.OpenFrom(ctx, rdb, name, newSource(nil), create, bloomsync.AllowOffline())),
		} {
			if _, fromServer := errors.AsType[redis.Error](err); !fromServer || errors.Is(err, io.EOF) {
				t.Errorf("user %q, database %d: got %v", options.Username, options.DB, err)
			}
		}
	}
}

func TestClient_ManyFiltersDoNotExhaustConnectionPool(t *testing.T) {
	t.Parallel()
	cluster := redistest.StartCluster(t, false)
	for _, rdb := range []redis.UniversalClient{
		redis.NewClient(&redis.Options{Addr: redistest.Start(t).Addr, PoolSize: 10, MaxActiveConns: 11}),
		redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{cluster.Nodes[0].Addr}, PoolSize: 10}),
	} {
		var replicas []*shared
		for _, name := range expect.Named("filter", 100) {
			replicas = append(replicas, expect.Must(bloomsync.Open[string](ctx, rdb, name, bloomsync.CreateIfMissing(100, 0.01))))
		}
		for _, s := range replicas {
			expect.OK(t, s.Add(ctx, "key"))
			expect.OK(t, rdb.Incr(ctx, "the application's").Err())
		}
		waitUntil(t, "idle connections", func() bool { return rdb.PoolStats().IdleConns == rdb.PoolStats().TotalConns })
		for _, s := range replicas {
			if status := s.Status(); status.Errors > 0 {
				t.Errorf("%+v", status)
			}
			expect.OK(t, s.Close(ctx))
		}
		expect.OK(t, rdb.Close())
	}
}

func TestClient_AutoPipelinerIsRejectedEvenIfWrapped(t *testing.T) {
	_, rdb := startParallelServer(t)
	pipeliner := expect.Must(rdb.AutoPipeline())
	for _, client := range []redis.UniversalClient{pipeliner, struct{ redis.UniversalClient }{pipeliner}} {
		for call, run := range callsOfAllPackages {
			if err := run(ctx, client); !errors.Is(err, bloomsync.ErrInvalid) || !strings.Contains(err.Error(), "AutoPipeliner") {
				t.Errorf("%s with %T: %v", call, client, err)
			}
		}
	}
}

func TestClient_OtherGoRedisTypeIsRejected(t *testing.T) {
	expect.Error(t, getLoadError(&redis.MultiDBClient{}), bloomsync.ErrInvalid)
}
