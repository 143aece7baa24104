package protocol

import (
	"slices"
	"time"

	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// localCopy is all that a replica holds: the filter in Redis through cursor, and
// whatever it has seen there that Redis has since lost.
type localCopy struct {
	// meta has the state at cursor or, just after a join, a later one. Its Head and
	// Written are those of the last end of the log that cursor has reached.
	meta     Meta
	cursor   Position
	ahead    []Position // its own entries past cursor, which it has applied already
	caughtUp bool       // cursor has reached an end of the log since the join
	layers   []*held    // those of the state that have not expired
	journal  journal
	unpacked []probe.Digest

	// Layers that have left the state, or are from before a join, go on answering
	// lookups. Once the new ones are loaded, settle sorts their keys out.
	former        []*held
	unsettled     bool
	mayHaveStrays bool // see findStrays
	unannounced   []unannounced
	changes       int   // counts the times that it has become unsettled
	indexedAt     int   // changes, when the queue last forgot its sent keys
	settled       State // as of then, with the highest cutoff seen; it has no layers before the first time

	lost       []lostEntry // to send again
	lostBits   *layer.Bits // answers for them meanwhile
	deadline   *int64      // an Expire that Redis has lost
	deadlineAt Stamp       // is at or after that Expire

	// For a filter with a source; see sourceView.
	awaitsScan          bool // until the copy has the result of the scan
	hadSource           bool
	lostThrough, leftAt Stamp // leftAt is the last entry of a log that it has left since settle
	stats               layer.Stats
	statsAt             Position
}

// lostEntry is the digests of an entry that Redis lacks.
type lostEntry struct {
	journaled
	digests []probe.Digest
}

func (c *localCopy) layer(id string) *held {
	if i := slices.IndexFunc(c.layers, func(h *held) bool { return h.ID == id }); i >= 0 {
		return c.layers[i]
	}
	return nil
}

func (c *localCopy) unsettle() {
	c.unsettled = true
	c.changes++
}

// current reports whether the copy holds exactly what the state says, besides what Redis has lost.
func (c *localCopy) current() bool {
	return !c.unsettled && !slices.ContainsFunc(c.layers, func(h *held) bool { return !h.current() || h.fetching })
}

// list is what lookups read.
func (c *localCopy) list() *layer.List {
	var layers []layer.Layer
	for _, h := range slices.Concat(c.former, c.layers) {
		if h.loaded && !slices.ContainsFunc(layers, func(l layer.Layer) bool { return l.Data == h.bits }) {
			layers = append(layers, layer.Layer{Shape: h.Shape, Data: h.bits})
		}
	}
	return layer.NewList(c.meta.Spec, layers)
}

// join leaves the log that the copy was on for that of m.
func (c *localCopy) join(m Meta, now Moment) {
	c.pass()
	// A cursor that the log should still have was on a lost tail.
	forked := c.cursor.Stamp > m.Watermark.Stamp
	c.mayHaveStrays = c.mayHaveStrays || forked
	for _, at := range append(c.ahead, c.cursor) {
		c.leftAt = max(c.leftAt, at.Stamp)
	}
	if forked {
		c.lostThrough = max(c.lostThrough, c.leftAt)
	}
	if c.settled.Layers != nil && m.Version.Stamp < c.meta.Version.Stamp && m.Deadline != c.meta.Deadline && !IsPastDeadline(c.meta.Deadline, now.Redis) {
		c.deadline, c.deadlineAt = new(c.meta.Deadline), c.meta.Version.Stamp
	}
	if m.Cutoff > c.deadlineAt {
		c.deadline = nil // it was meant for a filter that has since been replaced
	}
	for _, h := range c.layers {
		c.setAside(h)
	}
	c.meta, c.cursor, c.layers, c.ahead, c.caughtUp = m, m.Watermark, nil, nil, false
	c.meta.Head, c.meta.Written = m.Watermark, m.State.Written
	if m.Health == NoLog {
		c.meta, c.cursor = m, m.Head // the caller has made sure that the shards have its keys
	}
	c.unsettle()
}

// setAside takes h out of the state's layers. Entries that still wait for it may be lost.
func (c *localCopy) setAside(h *held) {
	for _, e := range h.waiting {
		c.lost = append(c.lost, lostEntry{Entry: e, until: h.Until})
	}
	if h.waiting, h.damage = nil, (damage{}); h.loaded {
		c.former = append(c.former, h)
	}
}

// adopt moves to the state of a log entry.
func (c *localCopy) adopt(s State, version Position) {
	c.layers = slices.DeleteFunc(c.layers, func(h *held) bool {
		i := s.Index(h.ID)
		if i >= 0 {
			h.Layer = s.Layers[i]
			h.noteMarks()
		} else if h.Born < s.Cutoff {
			if len(h.lacking) == 0 {
				// The remover has seen all its keys. They stay if Redis loses the removal before the copy has its result.
				h.newest = min(h.newest, s.Cutoff-1)
			}
			c.setAside(h)
			c.unsettle()
		} else if s.Watermark == version { // another replica has restored the filter, under new IDs
			c.setAside(h)
			c.unsettle()
		}
		return i < 0 // any other that has left has expired, or was empty
	})
	if s.Cutoff != c.meta.Cutoff || c.owesKeys() {
		c.unsettle() // another replica may have put them back
	}
	if s.Deadline != c.meta.Deadline || s.Cutoff > c.deadlineAt {
		c.deadline = nil
	}
	c.meta.State, c.meta.Version, c.meta.Text = s, version, ""
	c.awaitsScan = c.awaitsScan || s.Incomplete
}

// LargeLayer is the size from which a reload reuses a layer's memory. A smaller
// one is read beside the old, which keeps two forks of a full layer apart.
var LargeLayer uint64 = 64 << 20

// matchState gives each live layer of the state a held, and drops the rest.
func (c *localCopy) matchState(now Moment) (changed bool, err error) {
	expired := func(h *held) bool { return c.meta.Spec.HasExpired(h.Shape, now.Earliest) }
	before := len(c.layers) + len(c.former)
	c.layers, c.former = slices.DeleteFunc(c.layers, expired), slices.DeleteFunc(c.former, expired)
	changed = len(c.layers)+len(c.former) < before
	for _, l := range c.meta.Layers {
		if c.meta.Spec.HasExpired(l.Shape, now.Earliest) || c.layer(l.ID) != nil {
			continue
		}
		h, err := c.newHeld(l)
		if err != nil {
			return changed, err
		}
		c.layers, changed = append(c.layers, h), true
	}
	return changed, nil
}

func (c *localCopy) newHeld(l Layer) (*held, error) {
	for i, old := range slices.Backward(c.former) {
		if old.current() && marksOf(old.Layer) == marksOf(l) && old.lastEntry <= l.Through && old.lacking == nil {
			old.Layer, c.former = l, slices.Delete(c.former, i, i+1)
			return old, nil
		}
		if l.Bytes() >= LargeLayer && old.Born == l.Born && old.Geometry == l.Geometry && old.Until == l.Until && l.Born >= max(c.meta.nextCutoff(), c.settled.Cutoff) &&
			!slices.ContainsFunc(c.layers, func(h *held) bool { return h.bits == old.bits }) {
			h := hold(l, old.bits)
			h.previous, h.logged = old, l.Through == 0
			return h, nil
		}
	}
	bits, err := layer.NewBits(l.Geometry)
	h := hold(l, bits)
	h.logged = l.Through == 0
	if h.loaded = h.logged && l.Revision == 0; h.loaded {
		for i := range h.versions {
			h.versions[i].Known = true
		}
		h.noteMarks()
	}
	return h, err
}

// take applies an entry's digests, or keeps them for when their layer is ready.
// digests is those of e, or nil to unpack them.
func (c *localCopy) take(e Entry, digests []probe.Digest, now time.Time) {
	switch h := c.layer(e.Layer); {
	case h == nil: // it has expired, or a later state has dropped it
	case !h.loaded || h.fetching:
		h.waiting = append(h.waiting, e)
	default:
		if digests == nil {
			digests = c.unpack(e)
		}
		h.apply(digests, e.At.Stamp)
		c.journal.add(e, h, now)
	}
}

// unpack's result is good until the next call.
func (c *localCopy) unpack(e Entry) []probe.Digest {
	c.unpacked = c.meta.Spec.Unpack(c.unpacked[:0], e.Digests)
	return c.unpacked
}

// waitingBytes is the size of the entries that lookups cannot see yet.
func (c *localCopy) waitingBytes() (bytes int64) {
	for _, h := range c.layers {
		for _, e := range h.waiting {
			bytes += int64(len(e.Digests))
		}
	}
	return bytes
}
