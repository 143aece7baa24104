package redistest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
)

const settleLimit = time.Minute

func addresses(servers []*Server) (addrs []string) {
	for _, s := range servers {
		addrs = append(addrs, s.Addr)
	}
	return addrs
}

// IsMaster is false for a replica and for a server that is down.
func (s *Server) IsMaster() bool { return s.Info("replication", "role") == "master" }

// InSync returns an error unless s is a replica with a working link.
func (s *Server) InSync() error {
	if s.Info("replication", "master_link_status") != "up" {
		return fmt.Errorf("%s is not in sync", s.Addr)
	}
	return nil
}

// StartReplica starts a replica of s, and returns when it is in sync.
func (s *Server) StartReplica() *Server {
	replica := Start(s.t, "replicaof 127.0.0.1 "+s.Port())
	WaitUntil(s.t, settleLimit, replica.InSync)
	return replica
}

// Sentinel is a master, a replica and one sentinel.
type Sentinel struct {
	Nodes   []*Server
	Watcher *Server
}

// MasterName is the name by which the sentinel knows the master.
const MasterName = "main"

// StartSentinel returns when a failover can succeed.
func StartSentinel(t T) *Sentinel {
	master := Start(t)
	s := &Sentinel{Nodes: []*Server{master, master.StartReplica()}}
	s.Watcher = start(t, []string{"--sentinel"}, []string{
		"sentinel monitor " + MasterName + " 127.0.0.1 " + master.Port() + " 1",
		"sentinel down-after-milliseconds " + MasterName + " 1000",
		"sentinel failover-timeout " + MasterName + " 2000",
	})
	WaitUntil(t, settleLimit, s.Ready)
	return s
}

// Ready returns an error unless the sentinel sees a sound master and replica.
func (s *Sentinel) Ready() error {
	client := redis.NewSentinelClient(&redis.Options{Addr: s.Watcher.Addr})
	defer func() { _ = client.Close() }()
	replicas, err := client.Replicas(context.Background(), MasterName).Result()
	if err != nil || len(replicas) != 1 || replicas[0]["flags"] != "slave" || replicas[0]["master-link-status"] != "ok" {
		return errors.Join(fmt.Errorf("the sentinel sees %v", replicas), err)
	}
	return nil
}

// Serving returns an error unless there is one master, and the sentinel sends clients to it.
// After a failover that was cut short it can name a replica for over 20 s.
func (s *Sentinel) Serving() error {
	client := redis.NewSentinelClient(&redis.Options{Addr: s.Watcher.Addr})
	defer func() { _ = client.Close() }()
	named, err := client.GetMasterAddrByName(context.Background(), MasterName).Result()
	if err != nil {
		return err
	}
	for _, node := range s.Nodes {
		if node.IsMaster() != (node.Port() == named[1]) {
			return fmt.Errorf("the sentinel names %v, and %s is a %s", named, node.Addr, node.Info("replication", "role"))
		}
	}
	return nil
}

// Client returns a new client.
func (s *Sentinel) Client() *redis.Client {
	return closing(s.Watcher.t, redis.NewFailoverClient(&redis.FailoverOptions{MasterName: MasterName, SentinelAddrs: []string{s.Watcher.Addr}}))
}

// Cluster is three masters, which come first in Nodes, and perhaps a replica of each.
type Cluster struct {
	Nodes []*Server
	t     T
}

const slots = 16384

// startNode starts a node of a Cluster with the slots from first up to end.
func startNode(t T, first, end int) *Server {
	node := Start(t, "cluster-enabled yes", "cluster-node-timeout 1500",
		"cluster-replica-validity-factor 0", "cluster-allow-replica-migration no", "repl-ping-replica-period 1")
	if first < end {
		check(t, node.Admin.ClusterAddSlotsRange(context.Background(), first, end-1).Err())
	}
	return node
}

// StartClusterOfOne starts a Cluster of one shard, which a plain client can use.
func StartClusterOfOne(t T) *Server {
	node := startNode(t, 0, slots)
	WaitUntil(t, settleLimit, func() error { return node.Admin.Exists(context.Background(), "key").Err() })
	return node
}

// StartCluster returns when every node agrees on the slots.
func StartCluster(t T, withReplicas bool) *Cluster {
	const masters = 3
	c := &Cluster{t: t}
	for i := 0; i < masters || withReplicas && i < 2*masters; i++ {
		node := startNode(t, min(i*slots/masters, slots), min((i+1)*slots/masters, slots))
		node.Do("cluster", "set-config-epoch", i+1)
		for _, other := range c.Nodes {
			other.Do("cluster", "meet", "127.0.0.1", node.Port())
		}
		c.Nodes = append(c.Nodes, node)
	}
	for i, replica := range c.Nodes[masters:] {
		WaitUntil(t, settleLimit, func() error { return replica.Admin.ClusterReplicate(context.Background(), c.Nodes[i].id()).Err() })
	}
	WaitUntil(t, settleLimit, c.Ready)
	return c
}

func (s *Server) id() string { return fmt.Sprint(s.Do("cluster", "myid").Val()) }

// Ready returns an error unless every node is up, in sync and of one mind.
func (c *Cluster) Ready() error {
	ctx := context.Background()
	for _, node := range c.Nodes {
		nodes := node.Admin.ClusterNodes(ctx).Val()
		if !strings.Contains(node.Admin.ClusterInfo(ctx).Val(), "cluster_state:ok") || strings.Contains(nodes, "fail") ||
			strings.Count(nodes, "master") != 3 || strings.Count(nodes, "slave") != len(c.Nodes)-3 {
			return fmt.Errorf("%s sees\n%s", node.Addr, nodes)
		}
		if !node.IsMaster() {
			if err := node.InSync(); err != nil {
				return err
			}
		}
	}
	return c.agrees()
}

// Client returns a new client. With readOnly it sends reads to replicas.
func (c *Cluster) Client(readOnly bool) *redis.ClusterClient {
	return closing(c.t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: addresses(c.Nodes), ReadOnly: readOnly}))
}

// Masters returns the nodes that are masters now.
func (c *Cluster) Masters() []*Server {
	return slices.DeleteFunc(slices.Clone(c.Nodes), func(s *Server) bool { return !s.IsMaster() })
}

// ReplicaOf returns master's replica.
func (c *Cluster) ReplicaOf(master *Server) *Server {
	return c.Nodes[slices.IndexFunc(c.Nodes, func(s *Server) bool { return s.Info("replication", "master_port") == master.Port() })]
}

// Owner returns the master that serves key.
func (c *Cluster) Owner(key string) *Server {
	for _, node := range c.Masters() {
		if node.Admin.Exists(context.Background(), key).Err() == nil {
			return node
		}
	}
	c.t.Fatalf("no node serves %s", key)
	return nil
}

// MoveSlot moves key's slot to another master, one key at a time with a pause
// after each, as a slow resharding does.
func (c *Cluster) MoveSlot(key string, pause time.Duration) {
	ctx, masters, from := context.Background(), c.Masters(), c.Owner(key)
	to := masters[(slices.Index(masters, from)+1)%len(masters)]
	slot := int(from.Admin.ClusterKeySlot(ctx, key).Val())
	to.Do("cluster", "setslot", slot, "importing", from.id())
	from.Do("cluster", "setslot", slot, "migrating", to.id())
	for {
		time.Sleep(pause)
		keys := from.Admin.ClusterGetKeysInSlot(ctx, slot, 1).Val()
		if len(keys) == 0 {
			break
		}
		from.Do("migrate", "127.0.0.1", to.Port(), keys[0], 0, 5000, "replace")
	}
	// A heartbeat that the old owner has already sent can take the slot back.
	WaitUntil(c.t, settleLimit, func() error {
		to.Do("cluster", "bumpepoch")
		for _, node := range append([]*Server{to, from}, masters...) {
			node.Do("cluster", "setslot", slot, "node", to.id())
		}
		time.Sleep(100 * time.Millisecond)
		return errors.Join(to.Admin.Exists(ctx, key).Err(), c.agrees())
	})
}

// agrees returns an error unless all nodes give each slot the same master.
func (c *Cluster) agrees() error {
	var views []string
	for _, node := range c.Nodes {
		var owners []string
		for line := range strings.Lines(node.Admin.ClusterNodes(context.Background()).Val()) {
			if fields := strings.Fields(line); len(fields) > 8 { // the ID, seven more, and the slots
				owners = append(owners, fields[0]+fmt.Sprint(fields[8:]))
			}
		}
		slices.Sort(owners)
		views = append(views, fmt.Sprint(owners))
	}
	if views = slices.Compact(views); len(views) > 1 {
		return fmt.Errorf("the nodes disagree: %q", views)
	}
	return nil
}

// StopReplication keeps master's further writes from its replica, so that a
// failover loses them. The returned function undoes that.
func StopReplication(master, replica *Server) (resume func()) {
	master.Do("wait", 1, 2000)
	replica.Configure("masteruser", "nobody", "masterauth", "wrong")
	master.Do("client", "kill", "type", "replica")
	return func() { replica.Configure("masteruser", "", "masterauth", "") }
}
