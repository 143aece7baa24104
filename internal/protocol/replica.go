package protocol

import (
	"errors"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/retry"
)

// Config is a replica's settings.
type Config struct {
	Wish
	Name         string
	ID           string // random
	Keys         probe.KeyType
	MaxStaleness time.Duration // 0 for no bound
	Backlog      int
	FailWhenFull bool
	ReadOnly     bool
	Replicas     int // of Redis, that a Flush waits for
	Grace        Grace
	CanScan      bool // it has the filter's source, and may write
	Policy       RebuildPolicy
}

// phase is where a replica stands with the log.
type phase int

const (
	// joining: it must read the meta hash to find out what has become of the filter.
	joining phase = iota
	// following: it applies the log and appends to it, and loads shards meanwhile if it must.
	following
	closed
)

// Replica is the state machine of a process that keeps a copy. Its caller reports
// what happens, then calls Next and carries out the actions. Only Queue is safe
// for concurrent use.
type Replica struct {
	Queue Queue

	config Config
	phase  phase
	clock  Clock
	copy   *localCopy // nil until the filter is found, and once it is gone
	claims claims
	slots  [slots]slotState

	follower
	upkeep
	scanner
	health

	actions []Action
	wakeAt  time.Time
}

type slotState struct {
	busy      bool
	failures  int // in a row
	notBefore time.Time
	err       error // of the last action
}

// NewReplica returns a replica that has yet to join.
func NewReplica(config Config, now time.Time) *Replica {
	r := &Replica{config: config, claims: claims{id: config.ID}}
	r.Queue.keyType, r.Queue.backlog, r.Queue.failWhenFull = config.Keys, config.Backlog, config.FailWhenFull
	r.confirmed.began, r.workedAt, r.nextAudit, r.changed = now, now, now.Add(auditPeriod/4), true
	r.show(now)
	return r
}

// Next returns the actions to start, the events to announce, and when to call it
// again at the latest. Both slices are good until the next call.
func (r *Replica) Next(now time.Time) (actions []Action, events []Event, wakeAt time.Time) {
	r.actions, r.wakeAt = r.actions[:0], time.Time{}
	if r.phase != closed {
		moment := r.clock.At(now)
		r.updateCopy(moment)
		r.start(fetchSlot, moment, r.nextFetch)
		r.start(logSlot, moment, r.nextOnLog)
		r.start(upkeepSlot, moment, r.nextUpkeep)
		r.start(waitSlot, moment, r.nextWait)
		r.start(scanSlot, moment, r.nextScan)
	}
	r.Queue.setClaimedKeys(r.claims.pendingKeys())
	r.show(now)
	events, r.events = r.events, nil
	return r.actions, events, r.wakeAt
}

// start gives a free slot its next action, if it has one.
func (r *Replica) start(s slot, now Moment, next func(Moment) Action) {
	if state := &r.slots[s]; !state.busy && r.due(state.notBefore, now.Local) {
		if a := next(now); a != nil {
			a.base().slot, state.busy = s, true
			r.actions = append(r.actions, a)
		}
	}
}

// due reports whether t has come, and else arranges to be woken then.
func (r *Replica) due(t, now time.Time) bool {
	if !t.After(now) {
		return true
	}
	if r.wakeAt.IsZero() || t.Before(r.wakeAt) {
		r.wakeAt = t
	}
	return false
}

// Finish takes back an action that has been carried out.
func (r *Replica) Finish(action Action, now time.Time) {
	outcome := action.base()
	state := &r.slots[outcome.slot]
	if state.busy = false; r.phase == closed {
		return
	}
	switch a := action.(type) {
	case *Join:
		r.joined(a, now)
	case *Exchange:
		r.exchanged(a, now)
	case *Fetch:
		r.fetched(a, now)
	case *Commit:
		r.committed(a, now)
	case *Audit:
		r.audited(a, now)
	case *Rewrite:
		r.rewritten(a)
	case *Replicate:
		r.waited(a)
	case *ScanSource:
		r.scanned(a, now)
	}
	if state.err = outcome.Err; outcome.Err == nil {
		state.failures, state.notBefore = 0, time.Time{}
		return
	}
	state.notBefore = now.Add(retry.Backoff(state.failures))
	state.failures++
	if fault.IsAny(outcome.Err, ErrLeased, ErrSuperseded, errCancelled) {
		state.err = nil
	} else if r.noteError(outcome.Err, now); errors.Is(outcome.Err, fault.ErrVersion) {
		r.leaveLog(outcome.Err)
	}
}

// NoProgressTimeout is how long a call without a deadline waits while nothing works.
const NoProgressTimeout = 10 * time.Second

// BeginClose refuses further keys. It returns false if it has been called before.
func (r *Replica) BeginClose() (first bool) {
	first, r.closing, r.changed = !r.closing, true, true
	return first
}

// LastLook has the log and the shards checked once more, and a long log saved, since no
// other replica may be there to do so. It returns a number for [Replica.Looked].
func (r *Replica) LastLook() uint64 {
	r.mustAudit, r.leaving = true, r.wrote
	return r.Sync()
}

// Close ends all work.
func (r *Replica) Close() {
	r.phase, r.copy, r.closing, r.changed = closed, nil, true, true
	r.claims.failSent(errors.Join(fault.ErrClosed, fault.ErrUndecided))
	r.claims.fail(r.claims.end, fault.ErrClosed)
}
