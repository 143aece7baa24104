package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

const (
	workerVariable = "BLOOMSYNC_CHAOS_WORKER"
	filterName     = "chaos"
	rate           = 0.001
	batchKeys      = 20
	// All workers claim the keys of the present tick, and so race.
	claimTick = 50 * time.Millisecond
)

// role tells a worker process who it is.
type role struct {
	ID      uint64 // from 1; its keys are ID<<32 + 0, 1, 2 and so on
	Addrs   []string
	Cluster bool
	Remote  bool
	Epoch   time.Time
}

func (r role) client() redis.UniversalClient {
	const timeout = time.Second
	if r.Cluster {
		return redis.NewClusterClient(&redis.ClusterOptions{Addrs: r.Addrs, ReadTimeout: timeout})
	}
	return redis.NewFailoverClient(&redis.FailoverOptions{MasterName: redistest.MasterName, SentinelAddrs: r.Addrs, ReadTimeout: timeout})
}

// counts is a set of keys: how many of each worker's. Those of worker 0 are the claimed ones.
type counts map[uint64]uint64

func keysOf(worker, first, end uint64) (keys []uint64) {
	for i := first; i < end; i++ {
		keys = append(keys, worker<<32+i)
	}
	return keys
}

func (c counts) keys() (keys []uint64) {
	for worker, n := range c {
		keys = append(keys, keysOf(worker, 0, n)...)
	}
	return keys
}

// message is one line between the parent and a worker.
type message struct {
	Kind  string
	Round int    `json:",omitempty"` // in which a rebuild was asked for
	N     uint64 `json:",omitempty"`
	Keys  counts `json:",omitempty"`
	Text  string `json:",omitempty"`
}

type worker struct {
	role
	filter *bloomsync.Shared[uint64]
	rdb    redis.UniversalClient
	out    sync.Mutex
	acked  atomic.Uint64
	held   atomic.Pointer[[]uint64] // keys that this replica has been seen to hold
	source chan counts
}

func (w *worker) send(m message) {
	w.out.Lock()
	defer w.out.Unlock()
	if json.NewEncoder(os.Stdout).Encode(m) != nil {
		os.Exit(1)
	}
}

func work(description string) {
	ctx, w := context.Background(), &worker{source: make(chan counts, 1)}
	if err := json.Unmarshal([]byte(description), &w.role); err != nil {
		log.Fatal(err)
	}
	w.rdb = w.client()
	for err := error(nil); w.filter == nil; {
		if w.filter, err = bloomsync.Open[uint64](ctx, w.rdb, filterName); err != nil {
			log.Printf("worker %d: %v", w.ID, err)
			time.Sleep(200 * time.Millisecond)
		}
	}
	w.held.Store(new([]uint64))
	go w.add(ctx)
	go w.claim(ctx)
	go w.watch()
	for in := json.NewDecoder(os.Stdin); ; {
		var m message
		if in.Decode(&m) != nil {
			return
		}
		switch m.Kind {
		case "check":
			w.send(message{Kind: "reply", Text: w.check(m.Keys.keys())})
		case "holds":
			w.send(message{Kind: "reply", N: w.holds(m.Keys.keys())})
		case "measure":
			w.send(w.measure(m.N))
		case "rebuild":
			go w.rebuild(ctx, m.Round, m.N)
		case "source":
			w.source <- m.Keys
		case "close":
			_ = w.filter.Close(ctx) // only acknowledged keys are promised
			return
		}
	}
}

func (w *worker) add(ctx context.Context) {
	var remote *bloomsync.Remote[uint64]
	for n := uint64(0); ; time.Sleep(30 * time.Millisecond) {
		keys := keysOf(w.ID, n, n+batchKeys)
		w.send(message{Kind: "intends", N: n + batchKeys})
		if w.Remote && remote == nil {
			remote, _ = bloomsync.OpenRemote[uint64](ctx, w.rdb, filterName) // the next batch tries again
		}
		// Remote holds no copy, so only the Flush below makes the keys a promise.
		if remote != nil && n/batchKeys%2 == 0 && remote.AddBatch(ctx, keys) != nil {
			continue
		}
		if w.filter.AddBatch(ctx, keys) != nil || w.filter.Flush(ctx) != nil {
			continue
		}
		n += batchKeys
		w.acked.Store(n)
		w.send(message{Kind: "acked", N: n})
	}
}

func ticksSince(epoch time.Time) uint64 { return uint64(time.Since(epoch) / claimTick) }

func (w *worker) claim(ctx context.Context) {
	for ; ; time.Sleep(claimTick - time.Since(w.Epoch)%claimTick) {
		tick := ticksSince(w.Epoch)
		if won, _ := w.filter.AddIfNew(ctx, tick); won { // an error makes nobody a winner
			w.send(message{Kind: "won", N: tick})
		}
	}
}

// watch reports a "no" for a key that this replica holds. An error is allowed.
func (w *worker) watch() {
	for {
		// The pause grows with the keys, so that watching does not take the cores.
		time.Sleep(20*time.Millisecond + time.Duration(len(*w.held.Load()))*time.Microsecond)
		for _, keys := range [][]uint64{*w.held.Load(), keysOf(w.ID, 0, w.acked.Load())} {
			found := make([]bool, len(keys))
			_ = w.filter.TestBatch(keys, found)
			if i := slices.Index(found, false); i >= 0 {
				w.send(message{Kind: "broken", Text: fmt.Sprintf("key %x tests false; %+v", keys[i], w.filter.Status())})
				return
			}
		}
	}
}

// check returns what is wrong, without a call that could help the replica along.
func (w *worker) check(keys []uint64) string {
	found := make([]bool, len(keys))
	err := w.filter.TestBatch(keys, found)
	if status, i := w.filter.Status(), slices.Index(found, false); err != nil || status.Doubt != nil || !status.Connected || i >= 0 {
		return fmt.Sprintf("worker %d: first absent key at %d; %+v", w.ID, i, status)
	}
	if len(keys) > 0 {
		w.held.Store(&keys)
	}
	return ""
}

// holds returns how many of keys, from the first on, this replica holds. It
// counts whole batches, so that a false positive does not count.
func (w *worker) holds(keys []uint64) uint64 {
	n := slices.IndexFunc(keys, func(key uint64) bool {
		found, err := w.filter.Test(key)
		return !found || err != nil
	})
	if n < 0 {
		n = len(keys)
	}
	return uint64(n - n%batchKeys)
}

func (w *worker) measure(sample uint64) message {
	n, err := falsePositives(sample, localSample, w.filter.TestBatch)
	if err != nil {
		return message{Kind: "reply", Text: err.Error()}
	}
	return message{Kind: "reply", N: n}
}

func (w *worker) rebuild(ctx context.Context, round int, capacity uint64) {
	err := w.filter.Rebuild(ctx, func(_ context.Context, add func(uint64)) error {
		w.send(message{Kind: "scanning"})
		for _, key := range (<-w.source).keys() {
			add(key)
		}
		return nil
	}, bloomsync.Grace(200*time.Millisecond), bloomsync.Resize(capacity, 0))
	if err != nil {
		w.send(message{Kind: "not rebuilt", Text: err.Error()})
		return
	}
	w.send(message{Kind: "rebuilt", Round: round})
}
