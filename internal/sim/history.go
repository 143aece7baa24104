package sim

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"
)

// Times are counted from the start of the schedule.
const never = time.Duration(math.MaxInt64 / 2)

func (w *world) now() time.Duration { return time.Since(w.start) }

type span struct{ from, to time.Duration }

// oracle is the history: what was called, what it returned, and what went wrong when.
type oracle struct {
	batches  []*batch
	removals []*removal
	contests []*contest
	table    *table // nil in a schedule without one

	losses    []time.Duration // when Redis may have dropped acknowledged writes without a trace
	splits    []span          // of two masters
	rollbacks []span          // from the time of an earlier state to when Redis went back to it
	evictions []time.Duration
	swept     map[string]bool // keys that the library has deleted

	created                 bool // some Open has succeeded
	disturbed               bool // some call may have been cut short
	closedEarly             bool // some process has stopped with no fault
	expiryEvicted           bool // the record that an Expire leaves
	reseeded                bool
	clockBehind, clockAhead bool
	calm                    bool // the faults have stopped
	recovered               bool // and the time to recover has passed
	recoveredAt             time.Duration
	broken                  []string
}

// leastKeys makes it unlikely, at any rate, that a whole batch is a false positive.
const leastKeys = 8

// batch is keys that one call has written, and no other.
type batch struct {
	id      int
	keys    []string
	saved   bool // by Save
	began   time.Duration
	acked   time.Duration // when Redis was said to have them
	settled time.Duration // after this they cannot still be on their way
}

func (b *batch) String() string { return fmt.Sprintf("b%d (%d keys)", b.id, len(b.keys)) }

func (b *batch) acknowledge(at time.Duration) {
	b.acked = min(b.acked, at)
	b.settled = b.acked
}

func (w *world) newBatch(keys int) *batch {
	b := &batch{id: len(w.batches), keys: make([]string, keys), began: w.now(), acked: never, settled: never}
	for i := range b.keys {
		b.keys[i] = strconv.Itoa(b.id*10_000 + i)
	}
	w.batches = append(w.batches, b)
	return b
}

// sample is the keys that stand for the batch in lookups. The first and the last
// can lie in different log entries and layers.
func (b *batch) sample() []string {
	return slices.Concat(b.keys[:leastKeys/2], b.keys[len(b.keys)-leastKeys/2:])
}

// questions returns all batches and their samples, and then keys that were never added.
func (w *world) questions() (batches []*batch, keys []string) {
	for _, b := range w.batches {
		keys = append(keys, b.sample()...)
	}
	return slices.Clone(w.batches), append(keys, absentKeys[:leastKeys]...)
}

var absentKeys = func() (keys []string) {
	for i := range 5000 {
		keys = append(keys, "absent"+strconv.Itoa(i))
	}
	return keys
}()

type removalKind int

const (
	replacing removalKind = iota
	rebuilding
	deleting
	expiring
)

// removal is a call that removes the keys from before it.
type removal struct {
	span
	kind    removalKind
	content *batch // that it puts in their place
	ttl     time.Duration
	done    bool
}

func (w *world) newRemoval(kind removalKind, content *batch) *removal {
	r := &removal{span: span{w.now(), never}, kind: kind, content: content}
	w.removals = append(w.removals, r)
	return r
}

func (r *removal) end(at time.Duration, err error) {
	if r == nil {
		return
	}
	if r.to, r.done = at+r.ttl, err == nil; err != nil {
		r.to += mostLate // its commit may still be on its way
	}
}

// contest is the AddIfNew calls for one batch.
type contest struct {
	*batch
	winners []int // for each key
	pending int
	failed  bool
}

func (w *world) lose() { w.losses = append(w.losses, w.now()) }

// lostSince reports whether a write that began at t may have been lost, or gone to a deposed master.
func (w *world) lostSince(t time.Duration) bool {
	return w.deposed != nil || len(w.losses) > 0 && w.losses[len(w.losses)-1] >= t
}

func (w *world) duringSplit(s span) bool {
	return slices.ContainsFunc(w.splits, func(split span) bool { return split.from <= s.to && s.from <= split.to })
}

func (w *world) any(kinds ...removalKind) bool {
	return slices.ContainsFunc(w.removals, func(r *removal) bool { return slices.Contains(kinds, r.kind) })
}

// failed counts the removals of a kind that began before t and did not succeed.
func (w *world) failed(kind removalKind, t time.Duration) (n int) {
	for _, r := range w.removals {
		if r.kind == kind && r.from < t && !r.done {
			n++
		}
	}
	return n
}

// fail records a broken promise. Its first words are the same for all of its kind.
func (w *world) fail(promise, format string, args ...any) {
	if len(w.broken) == 0 {
		w.broken = append(w.broken, promise)
		w.log("BROKEN: %s: %s", promise, fmt.Sprintf(format, args...))
	}
}
