package sim

import (
	"cmp"
	"slices"
	"time"

	"github.com/bloomsync/bloomsync"
)

// The promise of a guard: a row that was written by the documented steps is never
// refused, but in the cases of docs/guarantees.md, and none stays refused.

const (
	// gap is how long after a loss a confirmed lookup may not have noticed it.
	gap = time.Second
	// secondScan is how long the scan that follows the first may take to come.
	secondScan = time.Minute + 15*time.Second
)

type lookup struct {
	span
	onDeposed bool
}

func (w *world) judgeRows(p *process, asked []*rows, found []bool, l lookup, err error) {
	switch {
	case err != nil && slices.Contains(found, false):
		w.fail("a no came with an error", "p%d: %v", p.id, err)
	case err != nil:
		w.count("get: fails open")
		return
	case !slices.Contains(found[len(found)-leastKeys:], false):
		w.fail("everything is present", "p%d finds keys that were never added", p.id)
	}
	w.count("get: answered")
	for i, r := range asked {
		whole := !slices.Contains(found[i*leastKeys:][:leastKeys], false)
		switch {
		case !whole && r.deleted > l.to:
			if excuse := w.mayBeRefused(r, l); excuse != "" {
				w.count("refused: " + excuse)
			} else if w.recovered {
				w.fail("a row stays refused", "p%d refuses %v", p.id, r)
			} else {
				w.fail("a row is refused", "p%d refuses %v", p.id, r)
			}
		case whole && w.mustBeDropped(r, l.from):
			w.fail("a deleted row outlives a rebuild", "p%d has %v", p.id, r)
		}
	}
}

// mayBeRefused returns the limit that applies, if any.
func (w *world) mayBeRefused(r *rows, l lookup) string {
	t := w.table
	writerIsGone := r.writer == nil || r.writer.dead || r.writer.role != shared
	during := func(times []time.Duration, s span) bool {
		return slices.ContainsFunc(times, func(at time.Duration) bool { return s.from <= at && at <= s.to })
	}
	switch {
	case r.unsent && (!w.recovered || writerIsGone):
		return "committed while Redis was down"
	case t.blind && w.lostSince(r.began) && (!w.recovered || writerIsGone):
		return "a loss, with no INFO"
	case r.pinned && (w.clockAhead || during(w.evictions, span{r.began, r.committed})) && (!w.recovered || writerIsGone):
		return "its pin may have been evicted, or have expired in a jump of the clock"
	case w.recovered:
		return ""
	case during(w.losses, span{max(r.began, l.from-gap), l.to}), w.duringSplit(span{r.began, r.committed}) && during(w.losses, span{l.from - gap, l.to}):
		return "in the gap after a loss"
	case l.onDeposed:
		return "asked of a deposed master"
	}
	// A scan waits only so long for the rows whose keys Redis has lost.
	grace := min(cmp.Or(t.grace, never), 5*time.Second)
	if !t.byHand {
		grace = 0
	}
	if during(w.losses, span{r.began, r.committed - grace}) ||
		slices.ContainsFunc(w.splits, func(s span) bool { return r.began <= s.to && s.from <= r.committed-grace }) {
		return "committed long after a loss, or on a deposed master"
	}
	return ""
}

// mustBeDropped is true of deleted rows after a Rebuild that carries nothing over.
func (w *world) mustBeDropped(r *rows, t time.Duration) bool {
	return w.untroubled() && !r.unsent && slices.ContainsFunc(w.table.rebuilds, func(rebuild span) bool {
		return rebuild.from > max(r.deleted, min(r.returned, r.committed))+time.Second && rebuild.to < t
	})
}

func (w *world) untroubled() bool {
	return len(w.losses)+len(w.evictions)+w.table.failedScans == 0 && !w.disturbed && !w.clockAhead
}

// checkTable waits, with no call but the start of a service if none is left, and then asks everyone.
func (w *world) checkTable() {
	w.runUntil(time.Minute, w.idle)
	w.pass(2 * mostLate)
	for range 5 {
		if !slices.ContainsFunc(w.alive(), func(p *process) bool { return p.hasSource }) {
			w.startService(shared, true)
			w.runUntil(time.Minute, w.idle)
		}
	}
	if w.pass(recovery); len(w.losses)+len(w.evictions) > 0 {
		w.pass(secondScan)
	}
	w.recovered, w.recoveredAt = true, w.now()
	report := func(err error) {
		if err != nil {
			w.fail("an error outlasts the faults", "%v", err)
		}
	}
	for _, p := range w.alive() {
		if p.handle != nil {
			p.get(report)
		}
	}
	w.newProcess(remote).loadOnly(func(f *bloomsync.Filter[string], _ span, err error) {
		if report(err); err == nil {
			w.checkRate(f)
		}
	})
	w.runUntil(time.Minute, w.idle)
	maxScans := 1
	if w.table.blind { // each OpenFrom scans once, since it cannot rule out a restart
		maxScans = len(slices.DeleteFunc(slices.Clone(w.processes), func(p *process) bool { return !p.hasSource }))
	}
	if t := w.table; w.untroubled() && t.auto == (bloomsync.RebuildPolicy{}) && t.scans > maxScans && !w.closedEarly {
		w.fail("a scan was needless", "there were %d", t.scans)
	}
}
