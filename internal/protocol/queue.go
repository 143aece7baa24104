package protocol

import (
	"cmp"
	"slices"
	"sync"

	"github.com/bloomsync/bloomsync/internal/deadline"
	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/seats"
)

// Queue holds the keys that Add has taken and the copy does not have yet, and
// publishes what lookups read. It has a lock of its own, so that an Add never
// waits for the state machine. Keys are numbered in the order of their adding.
type Queue struct {
	View probe.Current
	// StaleAt is when MaxStaleness runs out. A lookup checks it before it loads View, which is published first.
	StaleAt deadline.Deadline

	keyType      probe.KeyType
	backlog      int
	failWhenFull bool

	trays seats.Row[tray]

	mu      sync.Mutex  // comes before the lock of a tray
	refusal error       // why no key may be queued
	hashing *probe.View // with no tables; nil until the filter has been seen
	// Only the state machine drops or moves digests, so it may read them unlocked.
	digests   []probe.Digest
	buffer    []probe.Digest // all of digests' memory; fresh pages would cost more than the rest of an Add
	first     uint64         // the number of digests[0]
	stored    uint64         // keys below this number are in Redis
	dropped   int            // keys that could not be carried over to another hasher
	keys      keyBytes
	index     index
	openTrays int
	claimed   int // room that the keys of undecided claims take
	promised  int // room that trays have, or have filled since they were collected

	layers []probe.Table
	doubt  error
}

// addStride keeps a large batch from holding the lock for long.
const addStride = 16 << 10

// Push queues as many keys as the backlog takes. wake says that the state machine has new work.
func (q *Queue) Push(keys probe.Keys) (queued int, wake bool, err error) {
	if keys.Len <= trayKeys {
		seat := q.trays.Take()
		if seat.Value.room >= keys.Len {
			wake = seat.Value.take(keys)
			seat.Unlock()
			return keys.Len, wake, nil
		}
		seat.Unlock()
	}
	return q.pushLocked(keys)
}

func (q *Queue) pushLocked(keys probe.Keys) (queued int, wake bool, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.refusal != nil {
		return 0, false, q.refusal
	}
	if keys.Len < bulkKeys && q.hashing != nil {
		if taken, wake := q.pushThroughTray(keys); taken {
			return keys.Len, wake, nil
		}
	}
	if !q.failWhenFull {
		keys.Len = min(keys.Len, addStride)
	}
	if keys.Len, err = q.admit(keys.Len); keys.Len == 0 {
		return 0, false, err
	}
	end := q.end()
	q.makeRoom(keys.Len)
	if must := q.hashing == nil; must || !q.keys.bulk && keys.Len < bulkKeys {
		q.keys.keep(keys, end, must)
	}
	if q.hashing == nil { // the filter has not been seen yet, so these are only room
		q.digests = q.digests[:len(q.digests)+keys.Len]
		return keys.Len, false, nil
	}
	if q.digests = q.hashing.Hasher.Append(q.digests, keys); !q.index.add(q.digests[end-q.first:]) {
		q.reset(q.first)
	}
	return keys.Len, end == q.stored, nil
}

func (q *Queue) freeRoom() int { return q.backlog - len(q.digests) - q.promised - q.claimed }

// admit returns how many of keyCount keys the backlog takes now.
func (q *Queue) admit(keyCount int) (int, error) {
	if q.freeRoom() < keyCount {
		q.withdrawAll()
	}
	if !q.failWhenFull {
		return max(0, min(keyCount, q.freeRoom())), nil
	}
	if waiting := len(q.digests) + q.claimed; keyCount > q.freeRoom() && waiting > 0 { // else a large batch could never pass
		return 0, fault.New(fault.ErrBacklogFull, "%d keys are waiting", waiting)
	}
	return keyCount, nil
}

// reserveClaims takes room for some of keyCount claimed keys, and returns their number.
func (q *Queue) reserveClaims(keyCount int) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	keyCount, err := q.admit(keyCount)
	q.claimed += keyCount
	return keyCount, err
}

// setClaimedKeys frees the room of decided claims. Only the state machine writes claimed, so it may read it unlocked.
func (q *Queue) setClaimedKeys(keyCount int) {
	if q.claimed != keyCount {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.claimed = keyCount
	}
}

func (q *Queue) makeRoom(keys int) {
	if need := len(q.digests) + keys; need > cap(q.digests) {
		q.buffer = make([]probe.Digest, 2*need+8)
		q.digests = append(q.buffer[:0], q.digests...)
	}
}

// reset makes the index anew, of the keys from a number on.
func (q *Queue) reset(from uint64) {
	q.closeTrays()
	q.index.reset(q.digests[from-q.first:])
	q.publish()
}

// Full reports whether Push would make its caller wait.
func (q *Queue) Full() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.collect()
	return q.refusal == nil && len(q.digests)+q.claimed >= q.backlog
}

func (q *Queue) end() uint64 { return q.first + uint64(len(q.digests)) }

// Counts returns the number of keys ever queued, and of those that are in Redis.
func (q *Queue) Counts() (queued, stored uint64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.collect()
	return q.end(), q.stored
}

// unsent returns the first digests that are not known to be in Redis.
func (q *Queue) unsent(most int) []probe.Digest {
	q.mu.Lock()
	defer q.mu.Unlock()
	digests := q.digests[q.stored-q.first:]
	return digests[:min(len(digests), most)]
}

func (q *Queue) acknowledge(keys int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.stored += uint64(keys)
	q.keys.forgetBelow(q.stored)
	q.keys.bulk = keys >= bulkKeys && q.stored < q.end()
	q.collect() // which also tells the trays if they must wake the state machine
}

// release forgets the keys that are in Redis, once the copy answers for them.
// With idle, an empty queue also gives its memory back.
func (q *Queue) release(idle bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.collect()
	if q.dropStored(); len(q.digests) == 0 && !q.index.empty() {
		q.reset(q.first)
	}
	if idle && q.buffer != nil && len(q.digests) == 0 {
		q.digests, q.buffer, q.keys = nil, nil, keyBytes{}
		for t := range q.trays.Each() {
			*t = tray{}
		}
	}
}

// reindex has lookups stop finding, in the queue, keys that are in Redis. The copy must answer for them.
func (q *Queue) reindex() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.index.empty() {
		q.reset(q.stored)
	}
}

func (q *Queue) dropStored() {
	if q.stored == q.first {
		return
	}
	q.digests, q.first = q.digests[q.stored-q.first:], q.stored
	if spent := len(q.buffer) - cap(q.digests); spent >= len(q.digests) {
		q.digests = append(q.buffer[:0], q.digests...)
	}
}

// rehash makes the queue one of another hasher's digests. Keys whose bytes were not kept are dropped.
func (q *Queue) rehash(hasher probe.Hasher, rate float64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.index.useRate(rate); q.hashing != nil && hasher == q.hashing.Hasher {
		return
	}
	q.closeTrays()
	q.hashing = &probe.View{Hasher: hasher}
	q.hashing.Prepare(nil)
	q.dropStored()
	kept := q.keys.renumber(q.stored, q.end(), hasher, q.keyType)
	q.dropped += len(q.digests) - len(kept)
	q.first = q.end() - uint64(len(kept))
	q.digests, q.buffer, q.stored, q.layers = kept, kept[:cap(kept)], q.first, nil
	q.index.reset(q.digests)
	q.doubt = cmp.Or(q.doubt, fault.Stale(nil)) // with no layers until the next show, every key would be a "no"
	q.publish()
}

// show sets what lookups read besides the queue, and whether keys may be added.
func (q *Queue) show(layers []probe.Table, doubt, refusal error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.layers, q.doubt, q.refusal = layers, doubt, refusal; refusal != nil {
		q.withdrawAll()
	}
	q.publish()
}

func (q *Queue) publish() {
	v := &probe.View{Doubt: q.doubt}
	if q.hashing != nil {
		v.Hasher = q.hashing.Hasher
	}
	if q.doubt != fault.ErrClosed { //nolint:errorlint // it is never wrapped
		v.Tables = q.index.appendTables(slices.Clip(q.layers))
	}
	v.Prepare(q.View.Load())
	q.View.Store(v)
}

func (q *Queue) snapshot() []probe.Digest {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.collect()
	return slices.Clone(q.digests)
}
