package protocol

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// health is what lookups, waiting calls and Status are told.
type health struct {
	// dataErr says that the stored filter is missing, damaged or incompatible, so a "no" cannot be trusted.
	dataErr  error
	foundBy  uint64    // the exchange that last found it
	workedAt time.Time // the last sign that waiting will help
	closing  bool

	changed           bool // what lookups read must be made anew
	list              *layer.List
	doubt             error
	stale, incomplete bool
	live              bool

	status     Status
	reportedAt time.Time
	events     []Event
}

// Status becomes a bloomsync.Status, which documents it.
type Status struct {
	Name        string
	Doubt       error
	Closed      bool
	Connected   bool
	Polling     bool
	Lag         time.Duration
	Backlog     int
	LogBytes    uint64
	LastError   error
	LastErrorAt time.Time
	Reloads     uint64
	Repairs     uint64
	Checkpoints uint64
	Errors      uint64
	Blind       error
	Scans       Scans
}

var errBlind = errors.New("bloomsync: Redis refuses INFO, or has no run ID in it, so a restart or failover leads to a scan only if a live replica holds keys that it has lost, or at the next OpenFrom")

// Status describes the replica at our time now.
func (r *Replica) Status(now time.Time) Status {
	s := r.status
	queued, stored := r.Queue.Counts()
	s.Name, s.Doubt, s.Closed, s.Polling = r.config.Name, r.doubt, r.phase == closed, !r.hearsBell
	s.Connected = r.opened && !s.Closed && r.slots[logSlot].err == nil
	s.Lag, s.Backlog = now.Sub(r.confirmed.began), int(queued-stored)+r.claims.pendingKeys()
	if r.copy != nil {
		s.LogBytes = uint64(max(0, r.copy.meta.Unsaved()+r.copy.meta.Retained))
		s.Scans = r.copy.meta.Scans
		if s.Scans.HasSource && r.isBlind() {
			s.Blind = errBlind
		}
	}
	return s
}

// show publishes the copy and any doubt about it, if either has changed.
func (r *Replica) show(now time.Time) {
	c, bound := r.copy, r.config.MaxStaleness
	stale := r.confirmed.number == 0 || c == nil || c.settled.Layers == nil || bound > 0 && r.due(r.confirmed.began.Add(bound), now)
	if bound > 0 {
		defer r.Queue.StaleAt.Extend(r.confirmed.began.Add(bound))
	}
	incomplete := c != nil && c.awaitsScan
	if !r.changed && stale == r.stale && incomplete == r.incomplete {
		return
	}
	r.changed, r.stale, r.incomplete, r.list = false, stale, incomplete, nil
	var tables []probe.Table
	if c != nil {
		r.list = c.list()
		if tables = r.list.Tables; c.lostBits != nil {
			tables = append(slices.Clip(tables), c.lostBits.Table())
		}
	}
	wasLive := r.live
	r.doubt = r.currentDoubt()
	r.Queue.show(tables, r.doubt, r.refusal())
	if r.live = r.doubt == nil; r.live && !wasLive {
		r.announce(Event{Kind: Live})
	} else if wasLive && !r.live && r.phase != closed {
		r.announce(Event{Kind: Stale, Err: r.doubt})
	}
}

func (r *Replica) currentDoubt() error {
	switch {
	case r.phase == closed:
		return fault.ErrClosed
	case r.dataErr != nil:
		return fault.Stale(r.dataErr)
	case r.stale:
		return fault.Stale(cmp.Or(r.slots[logSlot].err, r.slots[fetchSlot].err))
	case r.incomplete:
		return fault.Stale(fault.ErrIncomplete)
	}
	return nil
}

// refusal returns the reason, if any, why no key may be added.
func (r *Replica) refusal() error {
	switch {
	case r.closing:
		return fault.ErrClosed
	case r.config.ReadOnly:
		return fault.ErrReadOnly
	}
	return r.permanentErr()
}

// permanentErr returns the error that ends a wait at once, if there is one.
func (r *Replica) permanentErr() error {
	if r.phase == closed {
		return fault.ErrClosed
	}
	if Permanent(r.dataErr) {
		return r.dataErr
	}
	return nil
}

// waitErr returns what keeps calls waiting, if anything is known to.
func (r *Replica) waitErr() error {
	err := cmp.Or(r.slots[logSlot].err, r.sendErr, r.slots[fetchSlot].err, r.slots[waitSlot].err)
	if c := r.copy; c != nil && (r.closing || c.owesKeys() || c.cutoff() > c.meta.Cutoff || c.meta.logIsFull()) {
		return cmp.Or(err, r.slots[upkeepSlot].err)
	}
	return err
}

// Trouble returns the last sign that waiting will help, and what keeps calls waiting.
func (r *Replica) Trouble() (workedAt time.Time, cause error) {
	return r.workedAt, cmp.Or(r.waitErr(), r.dataErr)
}

func (r *Replica) announce(e Event) {
	switch e.Kind {
	case Reloaded:
		r.status.Reloads++
	case Repaired:
		r.status.Repairs++
	case Checkpointed:
		r.status.Checkpoints++
	default:
	}
	r.events = append(r.events, e)
}

// noteError records a failure. A repeated one is an event only now and then.
func (r *Replica) noteError(err error, now time.Time) {
	s, since := &r.status, now.Sub(r.reportedAt)
	if s.LastError == nil || since > 10*time.Second || since > time.Second && s.LastError.Error() != err.Error() {
		r.reportedAt = now
		r.announce(Event{Kind: Failed, Err: err})
	}
	s.LastError, s.LastErrorAt = err, now
	s.Errors++
}

// The questions that waiting calls ask. Each says whether the call can return, and with what.

// Opened answers Open. With damage that another replica may yet repair, it returns the error but false.
func (r *Replica) Opened() (bool, error) {
	if errors.Is(r.dataErr, fault.ErrCorrupt) {
		return false, r.dataErr
	}
	err := cmp.Or(r.dataErr, r.slots[logSlot].err, r.slots[fetchSlot].err)
	if r.confirmed.number > 0 {
		return true, nil
	}
	return err != nil, err
}

// Synced answers a Sync. With failFast it gives up as soon as Redis is known to be out of reach.
func (r *Replica) Synced(exchange uint64, failFast bool) (bool, error) {
	permanent := r.permanentErr()
	switch err := cmp.Or(r.slots[logSlot].err, r.dataErr); {
	case r.phase == closed:
		return true, permanent
	case r.confirmed.number >= exchange:
		return true, nil
	case failFast && err != nil && permanent == nil:
		return true, fault.Stale(err)
	}
	// An older finding may be out of date: the filter can have been created again.
	return r.foundBy >= exchange && permanent != nil, permanent
}

// Flush is a call that waits for the keys added so far.
type Flush struct{ queued, claimed uint64 }

// Flush begins one.
func (r *Replica) Flush() Flush {
	queued, _ := r.Queue.Counts()
	return Flush{queued, r.claims.end}
}

// Flushed answers a Flush. It also waits for keys that Redis is known to have lost.
func (r *Replica) Flushed(f Flush) (bool, error) {
	if r.Queue.dropped > 0 {
		return true, fault.New(fault.ErrMismatch, "%q was replaced by a filter with another seed or digest width while too many keys were queued, and %d were dropped; open it again and add them", r.config.Name, r.Queue.dropped)
	}
	_, stored := r.Queue.Counts()
	owes := r.copy != nil && r.copy.owesKeys() && !r.config.ReadOnly
	if r.phase != closed && stored >= f.queued && r.claims.decided >= min(f.claimed, r.claims.end) && !owes {
		return true, nil
	}
	return r.permanentErr() != nil, r.permanentErr()
}

// Looked reports whether the last look of a Close has had its answer, or cannot get one.
func (r *Replica) Looked(exchange uint64) bool {
	return r.phase == joining || r.slots[logSlot].err != nil || r.confirmed.number >= exchange && (!r.mustAudit || r.slots[upkeepSlot].err != nil) || r.copy.unsettled
}

// Repaired answers a Close: it waits while Redis is known to lack what this replica has.
func (r *Replica) Repaired() (bool, error) {
	c := r.copy
	switch {
	case !r.canRestore() || errors.Is(r.dataErr, fault.ErrNotFound):
		return true, nil
	case r.dataErr != nil: // which this replica cannot put right
		return true, r.dataErr
	}
	damaged := slices.ContainsFunc(c.layers, func(h *held) bool { return h.damage.shards != nil })
	return r.phase == following && !c.unsettled && !c.owesKeys() && c.cutoff() == c.meta.Cutoff && c.meta.Health == Sound && !damaged, nil
}

// Tidied reports whether the checkpoint of a Close, if there is one, has ended.
func (r *Replica) Tidied() (bool, error) { return !r.slots[upkeepSlot].busy, nil }

// Claim queues an AddIfNew of as many of keys as the backlog takes, and returns nil if
// that is none. It returns ErrSuperseded if there is no filter to hash them for.
func (r *Replica) Claim(keys probe.Keys) (c *Claim, err error) {
	if err := r.refusal(); err != nil || r.copy == nil {
		return nil, cmp.Or(err, ErrSuperseded)
	}
	if keys.Len, err = r.Queue.reserveClaims(keys.Len); keys.Len == 0 {
		return nil, err
	}
	queued, _ := r.Queue.Counts()
	c = &Claim{Won: make([]bool, keys.Len), digests: r.copy.meta.Spec.Append(nil, keys), after: queued}
	r.claims.push(c)
	return c, nil
}

// Abandon withdraws the keys of c that have not been sent. It reports whether any may be stored without an answer.
func (r *Replica) Abandon(c *Claim) (undecided bool) {
	if c.Done {
		return false
	}
	c.abandoned = true
	r.claims.withdrawAbandoned()
	return len(c.digests) > c.Decided
}

// Claimed answers an AddIfNew.
func (r *Replica) Claimed(c *Claim) (bool, error) {
	if c.Done {
		return true, c.Err
	}
	return r.permanentErr() != nil, r.permanentErr()
}

// claimList is all that a claimed key must be absent from.
func (r *Replica) claimList() *probe.Group {
	all := &probe.Group{Hasher: r.copy.meta.Spec.Hasher, Tables: r.copy.list().Tables}
	if r.copy.lostBits != nil {
		all.Tables = append(all.Tables, r.copy.lostBits.Table())
	}
	return all
}

// View is a replica's filter at one moment.
type View struct {
	Meta    Meta
	Clock   Clock
	List    *layer.List // nil without a copy
	Doubt   error
	Refusal error
}

// View returns what the replica knows now.
func (r *Replica) View() View {
	v := View{Clock: r.clock, List: r.list, Doubt: r.doubt, Refusal: r.refusal()}
	if r.copy != nil {
		v.Meta = r.copy.meta
	}
	return v
}

// Loose returns the keys that lookups find and View's List lacks.
func (r *Replica) Loose() []probe.Digest {
	digests := r.Queue.snapshot()
	if r.copy != nil {
		for _, e := range r.copy.lost {
			digests = append(digests, e.digests...)
		}
	}
	return digests
}
