package protocol

import (
	"context"
	"errors"
	"slices"
	"time"
)

// How a replica keeps the layers of its copy in step with the state.

// errCancelled is what a Fetch ends with after a CancelFetch.
var errCancelled = context.Canceled

func (r *Replica) updateLayers(now Moment) {
	c := r.copy
	changed, err := c.matchState(now)
	if r.changed = r.changed || changed; err != nil {
		r.fallOffLog()
		r.leaveLog(err)
	}
	r.uploads = slices.DeleteFunc(r.uploads, func(u upload) bool {
		if h := c.layer(u.ID); h != nil && !h.current() {
			c.useUpload(u.Upload, now)
			r.changed = true
		}
		return r.reached.number >= u.exchange
	})
}

// upload is kept until an exchange has shown whether it was committed.
type upload struct {
	Upload
	exchange uint64
}

// BeginUpload holds fetches back while this process commits bits that it need not read again.
func (r *Replica) BeginUpload() { r.uploading++ }

// EndUpload ends what BeginUpload began.
func (r *Replica) EndUpload(uploads []Upload) {
	r.uploading--
	r.keepUploads(uploads)
}

func (r *Replica) keepUploads(uploads []Upload) {
	for _, u := range uploads {
		r.uploads = append(r.uploads, upload{u, r.Sync()})
	}
}

// updateCopy draws the conclusions from whatever has just happened.
func (r *Replica) updateCopy(now Moment) {
	if r.phase != following {
		return
	}
	c := r.copy
	if r.updateLayers(now); r.phase != following {
		return
	}
	for _, h := range c.layers {
		if c.meta.Spec.Window != 0 {
			r.due(now.Local.Add(c.meta.Spec.Expiry(h.Shape).Sub(now.Earliest)), now.Local)
		}
		if h.damage.err != nil && !h.current() && r.reached.number >= h.damage.exchange {
			r.dataErr, r.changed = h.damage.err, r.changed || r.dataErr == nil
			r.noteDamage(c.meta.Version, now.Local)
		}
	}
	if c.unsettled && c.caughtUp && !slices.ContainsFunc(c.layers, func(h *held) bool { return !h.current() || h.fetching }) {
		r.settle(now)
	}
	if r.watchSource(now.Local); c.current() && c.caughtUp {
		c.announceStrays(r.reached.number)
		r.confirm(r.reached, now.Local)
	}
	idle := now.Local.Sub(r.lastEntryAt) > journalIdle
	if waiting := c.waitingBytes(); waiting > max(c.meta.Bytes(), 64<<20) {
		r.fallOffLog() // the shards will have these entries sooner than memory does
	} else if waiting == 0 && !c.unsettled {
		r.show(now.Local)             // the copy must answer for the keys before the queue stops
		if c.indexedAt != c.changes { // a removal may have taken keys that were sent long ago
			c.indexedAt = c.changes
			r.Queue.reindex()
		}
		if !r.sending {
			r.Queue.release(idle)
		}
	}
	if !c.unsettled {
		c.journal.trim(c.meta.Bytes(), now.Local)
	}
	if idle {
		c.unpacked = nil
	}
}

func (r *Replica) settle(now Moment) {
	r.copy.settle(now)
	r.changed = true
}

// confirm records that the copy holds all that was in Redis when an exchange began.
func (r *Replica) confirm(p progress, now time.Time) {
	if p.number <= r.confirmed.number {
		return
	}
	if r.reloadCause != "" && r.opened {
		r.announce(Event{Kind: Reloaded, Cause: r.reloadCause})
	}
	if queued, stored := r.Queue.Counts(); queued == stored && len(r.claims.list)+len(r.copy.lost) == 0 {
		r.sendErr = nil
	}
	if r.waitErr() == nil {
		r.workedAt = now
	}
	r.changed = r.changed || r.dataErr != nil
	r.confirmed, r.opened, r.dataErr, r.reloadCause, r.brokeAt = p, true, nil, "", brokenLog{}
	r.damagedAt = time.Time{}
}

func (r *Replica) nextFetch(Moment) Action {
	c := r.copy
	if r.phase != following || r.uploading > 0 || len(r.uploads) > 0 {
		return nil
	}
	var a *Fetch
	for _, h := range c.layers {
		if h.previous != nil && !c.caughtUp {
			return nil // the log must first tell which of its bits the shards may rightly lack
		}
	}
	for _, h := range c.layers {
		if h.current() {
			continue
		}
		if a == nil {
			a = &Fetch{Hasher: c.meta.Spec.Hasher, First: !r.opened, changes: c.changes}
		}
		a.Layers = append(a.Layers, c.startFetch(h))
	}
	if a == nil {
		return nil
	}
	if c.caughtUp {
		a.reached = r.reached
	}
	if r.cancelled = false; r.reloadCause == "" {
		r.reloadCause = NewRevision
	}
	return a
}

func (r *Replica) fetched(a *Fetch, now time.Time) {
	c, moment := r.copy, r.clock.At(now)
	if c == nil {
		return
	}
	for i, f := range a.Layers {
		c.endFetch(f, i < a.Finished, r.begun+1, moment)
		if f.damage.err != nil {
			r.Sync()
		}
		if h := f.held; a.Err == nil && c.layer(h.ID) == h && (!h.loaded || h.revision != f.Revision) {
			a.Err, r.mustCall = errors.Join(h.damage.err, ErrSuperseded), true // updateCopy reports it if the layer stays
		}
	}
	// A newer revision may be waiting already. What was there when the fetch began is in the copy all the same.
	if r.changed = true; a.Err == nil && r.phase == following && a.reached.number > 0 && a.changes == c.changes {
		if c.unsettled && !slices.ContainsFunc(c.layers, func(h *held) bool { return !h.loaded }) {
			r.settle(moment)
		}
		if !c.unsettled {
			r.confirm(a.reached, now)
		}
	}
}
