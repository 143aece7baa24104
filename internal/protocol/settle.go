package protocol

import (
	"slices"

	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// One rule sorts out what a copy holds and Redis does not: a key stamped before
// the cutoff was removed, and any other was lost.

// cutoff is the highest that the copy has seen take effect.
func (c *localCopy) cutoff() Stamp { return max(c.meta.Cutoff, c.settled.Cutoff) }

// settle applies the rule. Every layer must be loaded. What is left in former and
// lost afterwards must be put back.
func (c *localCopy) settle(now Moment) {
	cutoff := c.cutoff()
	c.findStrays()
	c.former = slices.DeleteFunc(c.former, func(old *held) bool {
		return c.isInRedis(old) || old.newest == beforeAll || old.newest < cutoff
	})
	c.findLostEntries(now)

	settled := c.meta.State
	if settled.Cutoff < cutoff {
		settled.Cutoff, settled.Spec = cutoff, c.settled.Spec
	}
	c.settled, c.unsettled = settled, false
	if len(c.former)+len(c.lost) > 0 || slices.ContainsFunc(c.layers, func(h *held) bool { return len(h.lacking) > 0 }) {
		c.lostThrough = max(c.lostThrough, c.leftAt)
	}
	c.leftAt = beforeAll
}

// findStrays looks for keys whose bits have reached the shards while the entry that
// announces them was lost in a failover. Other replicas read them only after a new revision.
func (c *localCopy) findStrays() {
	for _, old := range c.former {
		for _, h := range c.layers {
			if h.lacking == nil && h.Born >= c.cutoff() && h.ID == old.ID && (old.Merged > h.Merged || c.mayHaveStrays && old.newestKey() != beforeAll) {
				h.lacking, h.newest = []int{}, max(h.newest, old.newestKey())
			}
		}
	}
	c.mayHaveStrays = false
}

// unannounced is a write of this replica to a layer's shards, after which its commit has failed.
type unannounced struct {
	held     *held
	newest   Stamp  // of its keys
	exchange uint64 // the first that began after it
}

// announceStrays asks for a new revision of each layer that such a write may have
// reached on another master. The copy must be current through the given exchange.
func (c *localCopy) announceStrays(reached uint64) {
	c.unannounced = slices.DeleteFunc(c.unannounced, func(u unannounced) bool {
		// A layer is held anew only when the replica has had to leave the log.
		if h := c.layer(u.held.ID); u.exchange <= reached && h != nil && h != u.held && h.Born >= c.cutoff() {
			h.lacking, h.newest = append([]int{}, h.lacking...), max(h.newest, u.newest)
		}
		return u.exchange <= reached
	})
}

// outlives reports whether h will be there for as long as a key that has the given
// stamp and the given end of its period.
func (c *localCopy) outlives(h *held, stamp Stamp, until int64, now Moment) bool {
	rebuiltFrom := c.meta.nextCutoff()
	return h.Born >= c.cutoff() && (h.Born >= rebuiltFrom || stamp < rebuiltFrom) && h.Until >= min(until, c.meta.Spec.FirstShape(now.Latest).Until)
}

// twins returns the state's layers that could hold old's keys as bits.
func (c *localCopy) twins(old *held) (twins []*held) {
	for _, h := range c.layers {
		if h.Geometry == old.Geometry && h.Until >= old.Until && h.Born >= c.cutoff() && (h.Born >= c.meta.nextCutoff() || old.newest < c.meta.nextCutoff()) {
			twins = append(twins, h)
		}
	}
	return twins
}

// isInRedis reports whether some layer has all of old's keys that the journal lacks.
func (c *localCopy) isInRedis(old *held) bool {
	journaled := c.journal.digestsOf(old, c.meta.Spec.Hasher)
	for _, h := range c.twins(old) {
		if old.coveredBy(h.bits, journaled) {
			h.newest = max(h.newest, old.newest)
			h.addMarks(old.marks...)
			return true
		}
	}
	return false
}

func (c *localCopy) findLostEntries(now Moment) {
	candidates, listed := c.lost, map[Position]bool{}
	for _, e := range candidates {
		listed[e.At] = true
	}
	for _, e := range c.journal.entries {
		if safe := slices.Contains(c.layers, e.holder) && c.outlives(e.holder, e.At.Stamp, e.until, now); !safe && !listed[e.At] {
			candidates = append(candidates, lostEntry{journaled: e})
		}
	}
	c.lost, c.lostBits = nil, nil
	for _, e := range candidates {
		if e.At.Stamp < c.cutoff() || c.meta.Spec.HasExpired(layer.Shape{Until: e.until}, now.Earliest) {
			continue
		}
		stored := probe.Group{Hasher: c.meta.Spec.Hasher}
		for _, h := range c.layers {
			if c.outlives(h, e.At.Stamp, e.until, now) {
				stored.Tables = append(stored.Tables, h.bits.Table())
			}
		}
		e.digests = slices.Clone(c.unpack(e.Entry))
		if len(stored.Tables) > 0 {
			e.digests = slices.DeleteFunc(e.digests, stored.Test)
		}
		if len(e.digests) > 0 {
			c.lost = append(c.lost, e)
		}
	}
	if all := dropRepeats(c.lost); len(all) > 0 {
		c.lostBits = transientBits(len(all), c.meta.Spec.Rate)
		c.lostBits.Add(all)
	}
}

// dropRepeats takes from each entry the digests that a later one will send, and returns all that are
// left. Every replica sends a lost entry again, so the copies would otherwise multiply with each loss.
func dropRepeats(lost []lostEntry) (all []probe.Digest) {
	sentBy := map[probe.Digest]*lostEntry{}
	for i := range slices.Backward(lost) {
		e := &lost[i]
		e.digests = slices.DeleteFunc(e.digests, func(d probe.Digest) bool {
			if later := sentBy[d]; later != nil && later.At.Stamp >= e.At.Stamp && later.until >= e.until {
				return true
			}
			sentBy[d] = e
			return false
		})
		all = append(all, e.digests...)
	}
	return all
}

// owesKeys reports whether the copy is known to have keys that Redis lacks.
func (c *localCopy) owesKeys() bool {
	return !c.unsettled && (len(c.former)+len(c.lost) > 0 || slices.ContainsFunc(c.layers, func(h *held) bool { return h.lacking != nil }))
}

// repair returns what one commit can put right, and why. The copy must be current.
func (c *localCopy) repair() (r repair, cause Cause) {
	r.version = c.meta.Version
	if r.deadline = c.deadline; r.deadline != nil {
		cause = LostDeadline
	}
	merged := map[*held]bool{}
	for _, h := range c.layers {
		if h.lacking != nil {
			r.layers, merged[h], cause = append(r.layers, lostLayer{Held: Held{h.Layer, h.bits, h.lacking}, newest: h.newestKey(), into: h.ID}), true, LostBits
		}
	}
	for _, old := range c.former {
		l := lostLayer{Held: Held{old.Layer, old.bits, AllShards(old.Geometry)}, newest: old.newestKey()}
		cause = LostLayer
		for _, h := range c.twins(old) {
			if l.into == "" && !merged[h] && h.Until == old.Until && (h.Born >= c.meta.nextCutoff() || l.newest < c.meta.nextCutoff()) && old.fitsInto(h) {
				l.into, merged[h], cause = h.ID, true, LostBits
				if capacity := old.roomLeftIn(h); h.ID == c.meta.Top().ID && capacity < h.Capacity {
					return repair{version: r.version, reserveIn: h.ID, capacity: capacity}, LostBits
				}
			}
		}
		r.layers = append(r.layers, l)
	}
	if c.settled.Cutoff > c.meta.Cutoff {
		r.removal, cause = removal{c.settled.Cutoff, c.settled.Spec, c.hadSource}, LostRemoval
	}
	if cause == "" && len(c.lost) == 0 {
		if r.drop = c.droppable(); r.drop != nil {
			cause = RemovedLayers
		}
	}
	return r, cause
}

// droppable returns the layers that a cutoff imposed again has left behind. Their
// newer keys are all in the journal, and settle has had those sent again.
func (c *localCopy) droppable() (ids []string) {
	for _, h := range c.layers {
		if h.Born < c.meta.Cutoff && h.newest < c.meta.Cutoff && h.ID != c.meta.Top().ID {
			ids = append(ids, h.ID)
		}
	}
	return ids
}

// everything returns the layers of a filter to write in place of a lost one.
func (c *localCopy) everything(now Moment) (layers []lostLayer) {
	for _, h := range slices.Concat(c.former, c.layers) {
		removed := h.Born < c.settled.Cutoff && h.newest < c.settled.Cutoff
		listed := slices.ContainsFunc(layers, func(l lostLayer) bool { return l.Data == h.bits })
		if h.loaded && !removed && !listed && !c.meta.Spec.HasExpired(h.Shape, now.Earliest) {
			layers = append(layers, lostLayer{Layer: h.Layer, Data: h.bits, newest: h.newestKey()})
		}
	}
	return layers
}

// hasKeysSince reports whether the copy has a key stamped at or after s that has not expired.
func (c *localCopy) hasKeysSince(s Stamp, now Moment) bool {
	live := func(stamp Stamp, until int64) bool {
		return stamp != beforeAll && stamp >= s && !c.meta.Spec.HasExpired(layer.Shape{Until: until}, now.Earliest)
	}
	return slices.ContainsFunc(c.lost, func(e lostEntry) bool { return live(e.At.Stamp, e.until) }) ||
		slices.ContainsFunc(slices.Concat(c.former, c.layers), func(h *held) bool {
			return live(h.newestKey(), h.Until) || slices.ContainsFunc(h.waiting, func(e Entry) bool { return live(e.At.Stamp, h.Until) })
		})
}
