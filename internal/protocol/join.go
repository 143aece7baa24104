package protocol

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
)

// What a replica does about the meta hash that it finds when it joins.

var errLost = errors.New("bloomsync: Redis has lost the filter, and a read-only replica cannot restore it")

// leaveLog goes back to joining. dataErr, if not nil, is why a "no" cannot be trusted meanwhile.
func (r *Replica) leaveLog(dataErr error) {
	if r.phase, r.goal = joining, nil; dataErr != nil {
		r.dataErr, r.foundBy, r.changed = dataErr, r.begun, true
	}
}

// fallOffLog is leaveLog for a copy that cannot go on from its cursor.
func (r *Replica) fallOffLog() {
	r.leaveLog(nil)
	r.offLog = true
	r.falls.Add(1)
	// The reload may bring in the bits of sent claims, and so make them lose to themselves.
	r.claims.failSent(ErrUndecided)
}

func (r *Replica) nextJoin(now Moment) Action {
	if r.slots[fetchSlot].busy {
		if !r.cancelled {
			r.cancelled, r.actions = true, append(r.actions, &CancelFetch{})
		}
		return nil // it writes to layers that the join sets aside
	}
	if planned := r.planned; planned != nil {
		r.planned = nil
		return planned
	}
	if Permanent(r.dataErr) && !r.wanted() && !r.due(r.lastBegan.Add(time.Second), now.Local) {
		return nil
	}
	r.begin(now.Local)
	return &Join{MayHaveExpired: r.copy != nil && r.copy.meta.Deadline != 0}
}

func (r *Replica) joined(a *Join, now time.Time) {
	if a.Err != nil {
		return
	}
	r.clock.Note(a.Reading)
	r.server = r.server.Later(a.Meta.Server)
	r.clock.See(a.Meta.Head.Stamp, now)
	moment := r.clock.At(now)
	if r.wasRemoved(&a.Meta, moment) || a.Expired {
		r.forget()
	}
	switch {
	case a.Meta.Exists():
		a.Err = r.foundFilter(a.Meta, moment)
	case a.Meta.Health == NoMeta:
		a.Err = r.foundNoMeta(a.Meta, moment)
	default:
		a.Err = r.foundNothing(a.Meta, moment)
	}
	if AboutData(a.Err) {
		r.leaveLog(a.Err)
		r.noteDamage(a.Meta.Version, now)
	}
}

// wasRemoved reports whether the filter of the copy was deleted or has expired.
func (r *Replica) wasRemoved(m *Meta, now Moment) bool {
	c := r.copy
	if m.Deleted && (c == nil || m.Cutoff > c.cutoff()) {
		// A filter that was created after the Delete is not the one that it deleted.
		if c == nil || slices.ContainsFunc(c.meta.Layers, func(l Layer) bool { return l.Born < m.Cutoff }) {
			r.deletedAt = max(r.deletedAt, m.Cutoff)
			return true
		}
	}
	if c == nil || m.Health == NoMeta || slices.ContainsFunc(c.meta.Layers, func(l Layer) bool { return m.Index(l.ID) >= 0 }) {
		return false
	}
	// By the wall clock, which runs on in a suspend.
	outOfTouch := r.reached.number > 0 && now.Local.Round(0).Sub(r.reached.began.Round(0)) >= TombstoneLife
	return outOfTouch || IsPastDeadline(r.deadlineOf(m), now.Earliest)
}

// deadlineOf returns the last deadline of the copy's filter that is known.
func (r *Replica) deadlineOf(m *Meta) int64 {
	if m.Expiry.Stamp > r.copy.meta.Version.Stamp {
		return m.Expiry.Deadline
	}
	return r.copy.meta.Deadline
}

func (r *Replica) forget() {
	r.copy, r.changed, r.opened = nil, true, r.opened || r.copy != nil
	r.claims.failSent(ErrUndecided)
	r.Queue.release(false)
}

// plan has a commit made before the next join.
func (r *Replica) plan(commit *Commit, cause Cause) error {
	if r.config.ReadOnly {
		return errLost
	}
	if commit.Clock, r.planned = r.clock, commit; cause != "" {
		commit.Job, commit.event = RepairJob, Event{Kind: Repaired, Cause: cause}
	}
	return nil
}

func (r *Replica) planRestore(m Meta, cause Cause, now Moment) error {
	r.fallOffLog()
	c := r.copy
	own, scans := c.settled, c.meta.Scans
	own.Mirror, own.Incomplete, own.Deadline = own.Mirror || c.meta.Mirror, c.awaitsScan, *cmp.Or(c.deadline, new(r.deadlineOf(&m)))
	scans.HasSource = (scans.HasSource || c.hadSource) && own.Spec.Window == 0
	return r.plan(&Commit{Edit: restore(m, own, scans, c.everything(now))}, cause)
}

// canRestore is false for a copy that has never been whole.
func (r *Replica) canRestore() bool { return r.copy != nil && r.copy.settled.Layers != nil }

func (r *Replica) foundNothing(m Meta, now Moment) error {
	switch {
	case r.canRestore() && !IsPastDeadline(r.deadlineOf(&m), now.Redis):
		return r.planRestore(m, LostFilter, now)
	case r.config.Create != nil && !r.opened: // only Open creates; a deleted filter stays deleted
		return r.plan(&Commit{Edit: Create(*r.config.Create)}, "")
	}
	r.fallOffLog()
	return m.Check()
}

func (r *Replica) foundNoMeta(m Meta, now Moment) error {
	hasLog := m.Head != Position{}
	switch {
	case r.config.ReadOnly:
	case hasLog && !r.logIsUseless:
		return r.plan(&Commit{Lost: &m}, LostMeta)
	case r.canRestore() && (!hasLog || r.copy.hasAllThrough(m.Head)):
		return r.planRestore(m, LostFilter, now)
	}
	r.logIsUseless = false
	return m.Check() // restoring would hide the loss of keys that this copy lacks
}

// hasAllThrough reports whether the copy has followed a log through head. It keeps those keys while it reloads.
func (c *localCopy) hasAllThrough(head Position) bool {
	return c.current() && c.cursor == head || slices.Contains(c.journal.passed, head)
}

// pass comes before each move of the cursor, since Redis may go back to where it is now.
func (c *localCopy) pass() {
	if c.current() {
		c.journal.passed = append(c.journal.passed, c.cursor)
	}
}

func (r *Replica) foundFilter(m Meta, now Moment) error {
	wish := Wish{Integers: r.config.Integers}
	if !r.opened {
		wish = r.config.Wish
	}
	wish.LowerCase = r.lowerCase
	if r.deletedAt > m.Cutoff && !m.writtenSince(r.deletedAt) && m.Layers[0].Born < r.deletedAt {
		if r.plan(&Commit{Edit: deleteAgain(m, r.deletedAt)}, LostDelete) == nil {
			return nil
		}
	}
	r.deletedAt = beforeAll
	if c := r.copy; c != nil && !joinable(c.meta.Spec, m.Spec) {
		switch {
		case r.canRestore() && !r.config.ReadOnly && c.settled.Cutoff > m.Cutoff && !m.writtenSince(c.settled.Cutoff):
			return r.planRestore(m, LostRemoval, now)
		case c.hasKeysSince(m.Cutoff, now):
			r.fallOffLog()
			return m.Fail(fault.ErrMismatch, "Redis has lost keys that this replica holds, and the filter now has another seed, window or digest width; Replace or Delete it")
		}
		r.forget()
	}
	if err := m.Grants(wish); err != nil {
		return err
	}
	if Permanent(r.dataErr) {
		r.dataErr, r.changed = nil, true
	}
	if r.copy != nil && !r.offLog {
		r.phase = following // only the meta hash was in the way
		return nil
	}
	if m.Health == NoLog && m.Unsaved() > 0 {
		if r.canRestore() && r.copy.hasAllThrough(m.Head) {
			return r.planRestore(m, LostFilter, now)
		}
		return m.Check()
	}
	if r.brokeAt == (brokenLog{m.Watermark, m.Version}) {
		r.brokeAt, r.mustCall = brokenLog{}, true
		return m.Fail(fault.ErrCorrupt, "its log has lost entries")
	}
	r.follow(m, now)
	return nil
}

// follow puts the copy on m's log, at its watermark.
func (r *Replica) follow(m Meta, now Moment) {
	if r.copy == nil {
		r.copy, r.lowerCase = &localCopy{}, new(m.Spec.LowerCase())
		r.claims.fail(r.claims.end, ErrSuperseded) // their digests may be of another hasher
	}
	r.Queue.rehash(m.Spec.Hasher, m.Spec.Rate)
	r.copy.join(m, now)
	r.phase, r.offLog, r.changed, r.behind, r.reloadCause = following, false, true, true, LeftTheLog
	r.counted, r.lastEntryAt, r.lastCheckpointAt = Position{}, now.Local, now.Local
}
