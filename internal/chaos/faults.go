package main

import (
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/bloomsync/bloomsync/internal/redistest"
)

const metaKey = "bloomsync:{" + filterName + "}:meta"

// topology is what the faults need of Sentinel and Cluster alike.
type topology struct {
	nodes   []*redistest.Server
	cluster *redistest.Cluster // nil for Sentinel
	ready   func() error       // whether it could take another fault
	serving func() error       // whether Redis is back
}

func startTopology(t redistest.T) (topology, role) {
	switch *topologyName {
	case "sentinel":
		s := redistest.StartSentinel(t)
		return topology{s.Nodes, nil, s.Ready, s.Serving}, role{Addrs: []string{s.Watcher.Addr}}
	case "cluster":
		c := redistest.StartCluster(t, true)
		return topology{c.Nodes, c, c.Ready, c.Ready}, role{Addrs: c.Client(false).Options().Addrs, Cluster: true}
	}
	t.Fatalf("unknown topology %q", *topologyName)
	return topology{}, role{}
}

func (t topology) masters() []*redistest.Server {
	return slices.DeleteFunc(slices.Clone(t.nodes), func(s *redistest.Server) bool { return !s.IsMaster() })
}

// victim returns a master, most often one with keys, and its replica.
func (s *soak) victim() (master, replica *redistest.Server) {
	masters := s.topology.masters()
	for range 3 {
		if master = masters[s.rng.IntN(len(masters))]; len(master.Keys("*")) > 0 {
			break
		}
	}
	for _, node := range s.topology.nodes {
		if node.Info("replication", "master_port") == master.Port() {
			replica = node
		}
	}
	return master, replica
}

// anyKey returns one of the node's keys, or else the meta hash's.
func (s *soak) anyKey(node *redistest.Server) string {
	keys := slices.Sorted(slices.Values(node.Keys("bloomsync:*")))
	if len(keys) == 0 {
		return metaKey
	}
	return keys[s.rng.IntN(len(keys))]
}

// target is what a fault strikes, and so what must be up before it is staged.
type target int

const (
	aWorker target = iota
	aMaster
	aMasterWithReplica
)

type fault struct {
	name   string
	target target
	lossy  bool // Redis may drop acknowledged writes, so that a claim can be won again
	stage  func()
}

func (f fault) evicts() bool { return strings.HasPrefix(f.name, "eviction") }

func names(faults []fault) string {
	var list []string
	for _, f := range faults {
		list = append(list, f.name)
	}
	return strings.Join(list, " + ")
}

// faultsNamed returns the fault of that name, or for "" all of them.
func (s *soak) faultsNamed(name string) []fault {
	list := slices.DeleteFunc(s.catalogue(), func(f fault) bool { return name != "" && f.name != name })
	if len(list) == 0 {
		s.t.Fatalf("unknown fault %q", name)
	}
	return list
}

func (s *soak) catalogue() []fault {
	onVictim := func(stage func(master *redistest.Server)) func() {
		return func() {
			master, _ := s.victim()
			stage(master)
		}
	}
	squeeze := func(policy string) func() {
		return onVictim(func(master *redistest.Server) {
			master.Configure("maxmemory-policy", policy, "maxmemory", master.Number("memory", "used_memory")*(50+s.rng.IntN(45))/100)
			s.hold(time.Second)
			master.Configure("maxmemory", 0)
		})
	}
	list := []fault{
		{"failover", aMasterWithReplica, true, func() { s.failOver(false) }},
		{"failover that loses the tail", aMasterWithReplica, true, func() { s.failOver(true) }},
		{"empty restart", aMaster, true, onVictim((*redistest.Server).Restart)},
		{"restore of an older dump", aMaster, true, onVictim(s.restore)},
		{"paused master", aMaster, true, onVictim(func(master *redistest.Server) {
			master.Signal("STOP")
			s.hold(3 * time.Second)
			master.Signal("CONT")
		})},
		{"FLUSHALL", aMaster, true, onVictim(func(master *redistest.Server) { master.Do("flushall") })},
		{"eviction under maxmemory", aMaster, true, squeeze("allkeys-random")},
		{"eviction of one key", aMaster, true, onVictim(func(master *redistest.Server) { s.rdb.Del(ctx, s.anyKey(master)) })},
		{"maxmemory without eviction", aMaster, false, squeeze("noeviction")},
		{"SCRIPT FLUSH", aMaster, false, onVictim(func(master *redistest.Server) { master.Do("script", "flush") })},
		{"cut connections", aMaster, false, onVictim(func(master *redistest.Server) {
			master.Do("client", "kill", "type", "normal")
			master.Do("client", "kill", "type", "pubsub")
		})},
		{"killed worker", aWorker, false, func() { s.restartWorker(func(p *process) { s.check(p.Process.Kill()) }) }},
		{"closed worker", aWorker, false, func() { s.restartWorker(func(p *process) { p.send(message{Kind: "close"}) }) }},
		{"paused worker", aWorker, false, func() {
			p := s.anyWorker()
			redistest.Signal(s.t, p.Process, "STOP")
			s.hold(4 * time.Second)
			redistest.Signal(s.t, p.Process, "CONT")
		}},
	}
	if c := s.topology.cluster; c != nil {
		list = append(list, fault{"resharding", aMaster, false, onVictim(func(master *redistest.Server) {
			s.dumps = nil // a node would take a dump with keys of another's slot for a migration
			for _, key := range []string{metaKey, s.anyKey(master)} {
				c.MoveSlot(key, time.Duration(s.rng.IntN(100))*time.Millisecond)
			}
		})})
	}
	return list
}

func (s *soak) restartWorker(stop func(*process)) {
	i := s.rng.IntN(workers)
	stop(s.workers[i])
	<-s.workers[i].ended
	if s.lastLossy == s.round {
		s.releaseUnheld(s.workers[i])
	}
	s.startWorker(i)
}

// takeDumps includes Redis's replicas, which may be masters by the time of a restore.
func (s *soak) takeDumps() {
	s.dumps = map[*redistest.Server][]byte{}
	for _, node := range s.topology.nodes {
		s.dumps[node] = node.Dump()
	}
}

// restore goes back to a dump that may be several faults and rebuilds old.
func (s *soak) restore(master *redistest.Server) {
	if s.dumps == nil {
		s.takeDumps()
		s.pause(time.Second)
	}
	master.RestartFrom(s.dumps[master])
}

// pair waits for a master that has a replica. A sentinel can begin a failover of its own at any time.
func (s *soak) pair() (master, replica *redistest.Server) {
	redistest.WaitUntil(s.t, time.Minute, func() error {
		if err := s.topology.serving(); err != nil {
			return err
		}
		if master, replica = s.victim(); replica == nil {
			return errors.New("the master has no replica")
		}
		return nil
	})
	return master, replica
}

func (s *soak) failOver(loseTail bool) {
	master, replica := s.pair()
	resume := func() {}
	if loseTail {
		resume = redistest.StopReplication(master, replica)
		s.hold(time.Second)
	}
	master.Kill()
	resume()
	if loseTail && s.topology.cluster == nil {
		// The sentinel may have had the wrong password written to the replica's file meanwhile.
		replica.Do("config", "rewrite")
	}
	redistest.WaitUntil(s.t, time.Minute, func() error {
		if !replica.IsMaster() {
			return errors.New("the replica is not promoted")
		}
		return nil
	})
	if master.Restart(); s.topology.cluster == nil {
		// The sentinel would do this too, several seconds later.
		master.Do("replicaof", "127.0.0.1", replica.Port())
		master.Do("config", "rewrite")
	}
}
