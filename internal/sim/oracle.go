package sim

import (
	"errors"
	"slices"
	"time"

	"github.com/bloomsync/bloomsync"
)

// The promises, as checks on the history. Each allowance is in docs/guarantees.md.

// mayBeRemoved reports whether a call or the window can rightly have removed b by now.
func (w *world) mayBeRemoved(b *batch) bool {
	if window := w.setup.window; window != 0 && (w.now()-b.began >= window || w.clockBehind) {
		return true // a window is measured on Redis's clock
	}
	return slices.ContainsFunc(w.removals, func(r *removal) bool {
		switch {
		case r.content == b:
			return false
		case r.to >= b.began:
			return true
		case r.kind == expiring:
			// The deadline is on Redis's clock, and can come back with an old state.
			return w.clockBehind || w.clockAhead || w.lostSince(r.from)
		}
		// A master that has missed the Delete takes keys for a filter that is gone.
		return r.kind == deleting && (w.duringSplit(span{r.from, never}) || w.cameBack(r, b))
	})
}

// cameBack reports whether Redis has lost r, and after b has gone back to a state that has r.
func (w *world) cameBack(r *removal, b *batch) bool {
	return slices.ContainsFunc(w.rollbacks, func(undo span) bool {
		return undo.from <= r.to && undo.to >= r.from && slices.ContainsFunc(w.rollbacks, func(redo span) bool {
			return redo.to >= b.began && redo.to > undo.to && redo.from >= r.from && redo.from <= undo.to
		})
	})
}

// mustBeFound reports whether a lookup that began at t must find b.
func (w *world) mustBeFound(b *batch, t time.Duration) bool {
	if b.acked >= t || w.mayBeRemoved(b) {
		return false
	}
	if !w.lostSince(b.began) {
		return true
	}
	// What Redis has lost comes back from a replica that holds it, if the seed is still the same.
	return w.recovered && !w.reseeded && slices.ContainsFunc(w.processes, func(p *process) bool {
		return slices.Contains(p.held, b) && (p.role == shared && w.hadTimeToRepair(p) || p.role == remote && w.hasResent(p, b, t))
	})
}

// hasResent reports whether the Remote p must have sent b again before t. It notices a loss by the server's identity.
func (w *world) hasResent(p *process, b *batch, t time.Duration) bool {
	lastLoss := w.losses[len(w.losses)-1]
	return len(w.evictions) == 0 && !w.clockAhead && lastLoss-b.began < time.Minute &&
		slices.ContainsFunc(p.syncs, func(s span) bool { return s.from > lastLoss+time.Second && s.to < t })
}

// hadTimeToRepair is true of a replica that is alive, or whose Close has met a healthy Redis after the last loss.
func (w *world) hadTimeToRepair(p *process) bool {
	return !p.dead || p.closed.to != 0 && !w.disturbed && !w.lostSince(p.closed.from)
}

// mustBeGone reports whether a lookup that began at t must not find b.
func (w *world) mustBeGone(b *batch, t time.Duration) bool {
	if window := w.setup.window; window != 0 && len(w.losses) == 0 && !w.clockBehind && !w.clockAhead && t-b.settled > window*13/10+5*time.Millisecond {
		return true
	}
	return slices.ContainsFunc(w.removals, func(r *removal) bool {
		if !r.done || r.from <= b.settled || r.to >= t {
			return false
		}
		if r.kind == expiring {
			return w.expiredForGood(r) && w.recovered
		}
		if w.any(expiring) && (w.clockBehind || w.clockAhead || w.expiryEvicted) {
			return false // a replica that has missed both can take the expiry for a loss
		}
		if r.kind == rebuilding && w.failed(rebuilding, r.to) >= 2 {
			return false // it may have reused the layer of the last failure
		}
		return len(w.losses) == 0 || w.recovered && w.outlivedItsLosses(r) && !w.mayBePutBackDuring(r, b)
	})
}

// mayBePutBackDuring reports whether a replica may have been sending b again, after
// a loss, when the rebuild r began. To the rebuild it is then a new key.
func (w *world) mayBePutBackDuring(r *removal, b *batch) bool {
	return r.kind == rebuilding && slices.ContainsFunc(w.losses, func(lost time.Duration) bool {
		return b.began <= lost && lost <= r.to && slices.ContainsFunc(w.processes, func(p *process) bool {
			return p.role == shared && !slices.ContainsFunc(p.syncs, func(s span) bool { return s.from > lost && s.to+time.Second < r.from })
		})
	})
}

// expiredForGood is true of an Expire that nothing has moved or undone.
func (w *world) expiredForGood(r *removal) bool {
	others := slices.ContainsFunc(w.removals, func(other *removal) bool { return other != r && other.to >= r.from })
	return !others && len(w.losses)+len(w.evictions) == 0 && !w.clockBehind && !w.clockAhead
}

// outlivedItsLosses reports whether r must still hold although Redis has lost writes.
func (w *world) outlivedItsLosses(r *removal) bool {
	if w.reseeded {
		return false
	}
	if !w.lostSince(r.from) {
		return true
	}
	// A replica that has seen it imposes it again. But old keys stay in a layer that has
	// taken newer ones on a master that lacked the removal.
	undone := w.losses[slices.IndexFunc(w.losses, func(t time.Duration) bool { return t >= r.from })]
	if w.duringSplit(r.span) || slices.ContainsFunc(w.batches, func(b *batch) bool { return b != r.content && b.settled >= r.from && b.began < w.recoveredAt }) {
		return false
	}
	return slices.ContainsFunc(w.alive(), func(p *process) bool {
		return p.role == shared && slices.ContainsFunc(p.syncs, func(s span) bool { return s.from > r.to && s.to < undone })
	})
}

// judgeLookup checks the answers to questions. own says that p's handle gave them.
func (w *world) judgeLookup(p *process, own bool, batches []*batch, found []bool, took span, err error) {
	if err != nil {
		if slices.Contains(found, false) {
			w.fail("a no came with an error", "p%d: %v", p.id, err)
		}
		return
	}
	if !slices.Contains(found[len(found)-leastKeys:], false) {
		w.fail("everything is present", "p%d finds keys that were never added", p.id)
	}
	if own {
		p.syncs = append(p.syncs, took)
	}
	own = own && p.role != remote
	for i, b := range batches {
		whole := !slices.Contains(found[i*leastKeys:][:leastKeys], false)
		switch {
		case !whole && w.mustBeFound(b, took.from):
			w.fail("a flushed key is absent", "p%d lacks %v", p.id, b)
		case whole && w.mustBeGone(b, took.from):
			w.fail("a removed key is back", "p%d has %v", p.id, b)
		case b.saved && w.lostSince(b.began): // p may have read bits that no commit stands for
		case whole && own && b.acked < took.from && !slices.Contains(p.held, b):
			p.held = append(p.held, b)
		}
	}
}

// checkHeldKeys runs whenever p has heard from Redis. A replica never says "no"
// for a key that it has had, whatever Redis loses.
func (w *world) checkHeldKeys(p *process) {
	if p.dead || p.replica == nil {
		return
	}
	for _, b := range p.held {
		first, _ := p.replica.Test(b.keys[0])
		last, _ := p.replica.Test(b.keys[len(b.keys)-1])
		if (!first || !last) && !w.mayBeRemoved(b) {
			w.fail("a replica has lost a key that it had", "p%d lacks %v", p.id, b)
		}
	}
}

func (w *world) judgeClaim(p *process, c *contest, won []bool, took span, err error) {
	c.pending--
	c.failed = c.failed || err != nil
	if errors.Is(err, errDied) {
		c.settled = never
		return
	}
	excused := w.lostSince(c.began) || w.mayBeRemoved(c.batch)
	for i := range won {
		if won[i] {
			if c.winners[i]++; c.winners[i] > 1 && !excused {
				w.fail("a claim has two winners", "p%d also wins %v", p.id, c)
			}
		}
	}
	if !slices.Contains(won, false) {
		c.acked = min(c.acked, took.to)
	}
	if c.pending == 0 && !c.failed && !excused && slices.Max(c.winners) == 0 {
		w.fail("a claim has no winner", "%v", c)
	}
}

// excuse reports whether an error may outlast the faults, so that only a person can end it.
func (w *world) excuse(err error) bool {
	replicas := slices.DeleteFunc(w.alive(), func(p *process) bool { return p.role != shared || len(p.syncs) == 0 })
	lost := len(w.losses) > 0
	// A Close that returned nil after the last loss has put the filter back.
	closedWhole := slices.ContainsFunc(w.processes, func(p *process) bool {
		return p.role == shared && p.dead && len(p.syncs) > 0 && w.hadTimeToRepair(p)
	})
	switch {
	case errors.Is(err, bloomsync.ErrMismatch):
		return w.reseeded && (lost || (w.clockAhead || w.clockBehind || len(w.evictions) > 0) && w.any(expiring))
	case errors.Is(err, bloomsync.ErrCorrupt):
		return (lost || len(w.evictions) > 0) && !slices.ContainsFunc(replicas, w.heldEverything)
	case errors.Is(err, bloomsync.ErrNotFound):
		return w.any(deleting, expiring) || lost && (len(replicas) == 0 && !closedWhole || w.reseeded) || !w.created
	}
	return false
}

// heldEverything reports whether p caught up with every write before the first damage.
func (w *world) heldEverything(p *process) bool {
	damaged, written := slices.Min(slices.Concat(w.losses, w.evictions)), time.Duration(0)
	for _, b := range w.batches {
		if b.began < w.recoveredAt {
			written = max(written, b.settled)
		}
	}
	for _, r := range w.removals {
		written = max(written, r.to)
	}
	return slices.ContainsFunc(p.syncs, func(s span) bool { return s.from > written && s.to < damaged })
}
