package protocol

import (
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// A tray takes the keys of small Adds without the queue's lock. The queue opens
// it with some of the backlog's room, and collects its keys whenever it looks at
// its own. Until the tray is closed, lookups find them in the tray's table.
type tray struct {
	room      int // 0 while it is closed
	hashing   *probe.View
	table     *layer.Bits
	digests   []probe.Digest // all that are in table
	collected int
	keys      keyBytes // numbered by their place in digests
	wakes     bool     // the queue has nothing to send, so the state machine will not come by itself
}

// trayKeys sizes a tray's table to stay in the L1 cache. With one table for a
// long queue, cache misses were half of an Add.
const trayKeys = 1 << 10

// take needs room for all keys.
func (t *tray) take(keys probe.Keys) (wake bool) {
	first := len(t.digests)
	if keys.Len == 1 {
		d := t.hashing.Digest(keys.Type, keys.First)
		t.digests = append(t.digests, d)
		t.table.Set(d)
	} else {
		t.digests = t.hashing.Hasher.Append(t.digests, keys)
		t.table.Add(t.digests[first:])
	}
	if !t.keys.bulk {
		t.keys.keep(keys, uint64(first), false)
	}
	t.room, t.wakes, wake = t.room-keys.Len, false, t.wakes
	return wake
}

// collect moves the keys of all trays into the queue.
func (q *Queue) collect() {
	if q.openTrays == 0 {
		return
	}
	for t := range q.trays.Each() {
		q.collectFrom(t)
	}
}

func (q *Queue) collectFrom(t *tray) {
	fresh := t.digests[t.collected:]
	q.keys.takeOver(&t.keys, q.end()-uint64(t.collected))
	q.makeRoom(len(fresh))
	q.digests, q.promised, t.collected = append(q.digests, fresh...), q.promised-len(fresh), len(t.digests)
	t.wakes, t.keys.bulk = q.end() == q.stored, q.keys.bulk || q.keys.bytes >= mostKeyBytes
}

// withdraw leaves t no room, and returns its keys to the queue.
func (q *Queue) withdraw(t *tray) {
	q.collectFrom(t)
	q.promised, t.room = q.promised-t.room, 0
}

func (q *Queue) withdrawAll() {
	if q.promised > 0 {
		for t := range q.trays.Each() {
			q.withdraw(t)
		}
	}
}

// closeTrays must be followed by a reset of the index.
func (q *Queue) closeTrays() {
	for t := range q.trays.Each() {
		q.withdraw(t)
		t.table, t.digests, t.collected = nil, t.digests[:0], 0
	}
	q.openTrays = 0
}

// pushThroughTray gives a tray room for keys, if the backlog has it. It is called under q.mu.
func (q *Queue) pushThroughTray(keys probe.Keys) (taken, wake bool) {
	seat := q.trays.Take()
	t := &seat.Value
	q.withdraw(t)
	if len(t.digests)+keys.Len > trayKeys {
		if !q.index.retire(t.table, t.digests) {
			seat.Unlock()
			q.reset(q.first)
			return q.pushThroughTray(keys)
		}
		t.table, t.digests, t.collected = nil, t.digests[:0], 0
		q.openTrays--
	}
	defer seat.Unlock()
	if t.table == nil {
		t.table, t.hashing = q.index.openTable(), q.hashing
		q.openTrays++
		q.publish()
	}
	room := min(trayKeys-len(t.digests), q.freeRoom())
	if room < keys.Len {
		return false, false
	}
	t.room, q.promised = room, q.promised+room
	return true, t.take(keys)
}
