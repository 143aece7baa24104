package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

const (
	workers = 3
	// remoteStride is the step between the keys that a round looks up through Remote.
	remoteStride = 7
	// recovery is how soon after Redis's return the filter must be whole.
	recovery = 15 * time.Second
)

var ctx = context.Background()

type soak struct {
	t        redistest.T
	rng      *rand.Rand
	topology topology
	role     role
	rdb      redis.UniversalClient
	workers  [workers]*process

	dumps     map[*redistest.Server][]byte
	meanwhile func() // stages a second fault while the first lasts
	verified  counts // the keys that every replica was last seen to hold

	slowestRecovery   time.Duration
	itsCheck          time.Duration // the part of it that went on looking up the ledger's keys
	rates             [2]rates      // under the rate asked, and under twice that
	samples, released uint64
	overlaps, nested  int
	beyondRepair      int

	mu sync.Mutex // guards the ledger
	// A row is in the system of record as soon as its worker intends to add it.
	intended, acked counts
	round           int
	lastLossy       int            // the last round in which Redis may have dropped writes
	wonIn           map[uint64]int // the round in which each claim was first won
	wonAgain        int
	rebuilds        int
	lastRebuilt     int // the last round in which a successful rebuild began
	rebuildErr      string
	broken          []string
}

func newSoak(t redistest.T, rng *rand.Rand) *soak {
	s := &soak{t: t, rng: rng, intended: counts{}, acked: counts{}, wonIn: map[uint64]int{}, lastLossy: -9, lastRebuilt: -1}
	s.topology, s.role = startTopology(t)
	s.role.Remote, s.role.Epoch = *mirror, time.Now()
	s.rdb = s.role.client()
	f, err := bloomsync.New[uint64](2000, rate)
	s.check(err)
	var opts []bloomsync.SaveOption
	if *mirror {
		opts = append(opts, bloomsync.Mirror())
	}
	s.check(bloomsync.Save(ctx, s.rdb, filterName, f, opts...))
	for i := range s.workers {
		s.startWorker(i)
	}
	s.verify(time.Now())
	return s
}

func (s *soak) check(err error) {
	if err != nil {
		s.t.Fatalf("%v", err)
	}
}

// process is a running worker.
type process struct {
	*exec.Cmd
	id      uint64
	mu      sync.Mutex
	in      *json.Encoder
	replies chan message
	ended   chan struct{}
}

func (p *process) send(m message) {
	p.mu.Lock()
	defer p.mu.Unlock()
	_ = p.in.Encode(m) // it may have been killed
}

func (s *soak) startWorker(i int) {
	s.role.ID++
	description, err := json.Marshal(s.role)
	s.check(err)
	self, err := os.Executable()
	s.check(err)
	p := &process{Cmd: exec.Command(self), id: s.role.ID, replies: make(chan message, 1), ended: make(chan struct{})}
	p.Env, p.Stderr = append(os.Environ(), workerVariable+"="+string(description)), os.Stderr
	redistest.DieWithParent(p.Cmd)
	in, errIn := p.StdinPipe()
	out, errOut := p.StdoutPipe()
	s.check(errors.Join(errIn, errOut, p.Start()))
	s.t.Cleanup(func() { _ = p.Process.Kill() })
	p.in, s.workers[i] = json.NewEncoder(in), p
	go s.listen(p, out)
}

func (s *soak) listen(p *process, out io.Reader) {
	defer close(p.ended)
	for lines := json.NewDecoder(out); ; {
		var m message
		if lines.Decode(&m) != nil {
			_ = p.Wait() // it has been killed or has closed
			return
		}
		s.record(p, m)
	}
}

func (s *soak) record(p *process, m message) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch m.Kind {
	case "intends":
		s.intended[p.id] = m.N
	case "acked":
		s.acked[p.id] = m.N
	case "won":
		if first, again := s.wonIn[m.N]; !again {
			s.wonIn[m.N] = s.round
		} else if s.wonAgain++; s.lastLossy < first-1 {
			s.broken = append(s.broken, fmt.Sprintf("claim %d has two winners, and Redis has dropped nothing", m.N))
		}
	case "scanning":
		go p.send(message{Kind: "source", Keys: s.rows()})
	case "rebuilt":
		s.rebuilds++
		s.lastRebuilt = max(s.lastRebuilt, m.Round)
	case "not rebuilt":
		s.rebuildErr = m.Text
	case "reply":
		p.replies <- m
	case "broken":
		s.broken = append(s.broken, m.Text)
	}
}

// rows is the system of record. The caller holds mu.
func (s *soak) rows() counts {
	rows := counts{0: ticksSince(s.role.Epoch)}
	for id, n := range s.intended {
		rows[id] = n + 10*batchKeys // a worker's latest intention may still be in its pipe
	}
	return rows
}

func (s *soak) run(round int, faults []fault) {
	s.mu.Lock()
	s.round = round
	if slices.ContainsFunc(faults, func(f fault) bool { return f.lossy }) {
		s.lastLossy = round
	}
	s.mu.Unlock()
	defer func() {
		if failure := recover(); failure != nil {
			info, err := bloomsync.Inspect(ctx, s.rdb, filterName)
			panic(fmt.Sprintf("round %d (%s), seed %d: %v\n%+v %v\n%v", round, names(faults), *seed, failure, info, err, s.rdb.HGetAll(ctx, metaKey).Val()))
		}
	}()
	if s.dumps == nil || s.rng.IntN(3) == 0 {
		s.takeDumps()
	}
	// A rebuild runs into one fault in three. A small capacity makes the filter grow again.
	if s.rng.IntN(3) == 0 {
		s.anyWorker().send(message{Kind: "rebuild", Round: round, N: []uint64{0, 5000, 1e6}[s.rng.IntN(3)]})
	}
	s.pause(400 * time.Millisecond)
	s.stageRound(faults)
	redistest.WaitUntil(s.t, time.Minute, s.topology.serving)
	back := time.Now()
	if slices.ContainsFunc(faults, fault.evicts) && s.staysDamaged(back) {
		s.replaceBeyondRepair()
		back = time.Now()
	}
	s.verify(back)
	redistest.WaitUntil(s.t, time.Minute, s.topology.ready)
}

func (s *soak) pause(most time.Duration) { time.Sleep(time.Duration(s.rng.Int64N(int64(most)))) }

func (s *soak) anyWorker() *process { return s.workers[s.rng.IntN(workers)] }

// verify waits until every worker writes again, and all of them and Redis hold
// every acknowledged key. That must be soon after start. Then it checks the rate.
func (s *soak) verify(start time.Time) {
	before, factor := s.acknowledged(), s.rateFactor()
	var promised counts
	redistest.WaitUntil(s.t, recovery-time.Since(start), func() error {
		promised = s.acknowledged()
		for _, p := range s.workers {
			if promised[p.id] == before[p.id] {
				return fmt.Errorf("worker %d has stopped writing; %s", p.id, s.ask(p, nil))
			}
		}
		return nil
	})
	var checkBegan time.Time
	redistest.WaitUntil(s.t, recovery-time.Since(start), func() error {
		checkBegan = time.Now()
		return s.whole(promised)
	})
	if took := time.Since(start); took > s.slowestRecovery {
		s.slowestRecovery, s.itsCheck = took, time.Since(checkBegan)
	}
	s.verified = promised
	s.checkRate(factor)
}

// acknowledged also ends the soak if a promise has been broken.
func (s *soak) acknowledged() counts {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.broken) > 0 {
		s.t.Fatalf("%q", s.broken)
	}
	return maps.Clone(s.acked)
}

// ask returns what keeps a worker from vouching for keys.
func (s *soak) ask(p *process, keys counts) string {
	return s.request(p, message{Kind: "check", Keys: keys}).Text
}

func (s *soak) request(p *process, m message) message {
	p.send(m)
	select {
	case reply := <-p.replies:
		return reply
	case <-time.After(recovery):
		s.t.Fatalf("worker %d does not answer", p.id)
		return message{}
	}
}

func (s *soak) whole(promised counts) error {
	for _, p := range s.workers {
		if text := s.ask(p, promised); text != "" {
			return errors.New(text)
		}
	}
	// Inspect comes first because Load would call for a repair.
	if _, err := bloomsync.Inspect(ctx, s.rdb, filterName); err != nil {
		return err
	}
	f, err := bloomsync.Load[uint64](ctx, s.rdb, filterName)
	if err != nil {
		return err
	}
	keys := promised.keys()
	found := make([]bool, len(keys))
	if f.TestBatch(keys, found); slices.Contains(found, false) {
		return fmt.Errorf("the stored filter lacks key %x", keys[slices.Index(found, false)])
	}
	if *mirror {
		// Asking for every key would take longer each round. These are a few of each batch, and others next time.
		var some []uint64
		for i := int(s.samples % remoteStride); i < len(keys); i += remoteStride {
			some = append(some, keys[i])
		}
		found = found[:len(some)]
		remote, err := bloomsync.OpenRemote[uint64](ctx, s.rdb, filterName)
		if err == nil {
			err = remote.TestBatch(ctx, some, found)
		}
		if err != nil || slices.Contains(found, false) {
			return errors.Join(errors.New("a remote lookup misses a key"), err)
		}
	}
	return nil
}

func (s *soak) summary() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return fmt.Sprintf("%d keys, %d processes, %d rebuilds, %d claims (%d won again after a loss), slowest recovery %v (%v of it the check), "+
		"%d overlaps (%d while the first fault lasted), %d keys that no live replica held, beyond repair in %d rounds, "+
		"highest measured rate %.2f× the target in %d checks against 1×, and %.2f× in %d against 2×",
		len(s.acked.keys()), s.role.ID, s.rebuilds, len(s.wonIn), s.wonAgain, s.slowestRecovery.Round(100*time.Millisecond), s.itsCheck.Round(100*time.Millisecond),
		s.overlaps, s.nested, s.released, s.beyondRepair,
		s.rates[0].worst/rate, s.rates[0].rounds, s.rates[1].worst/rate, s.rates[1].rounds)
}
