package protocol

import (
	"errors"
	"slices"
	"time"
	"unsafe"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/retry"
)

// progress names an exchange. Exchanges are numbered from 1.
type progress struct {
	number uint64
	began  time.Time
}

// Number is what [Replica.Synced] takes.
func (p progress) Number() uint64 { return p.number }

// goal is an end of the log that an exchange has seen and the cursor has yet to reach.
type goal struct {
	progress
	meta Meta
}

// brokenLog is a log that did not go on from its own watermark.
type brokenLog struct{ watermark, version Position }

// follower is how far a replica has come on the log, and what it owes it.
type follower struct {
	begun     uint64
	lastBegan time.Time
	syncsWant uint64   // the exchange that the latest Sync waits for
	goal      *goal    // nil at the end of the log
	reached   progress // the cursor has passed all that was in the log when this began
	confirmed progress // and the copy holds all of it

	heard         Position // the latest announced on the bell
	behind        bool     // the log may have more than the bell has told
	hearsBell     bool
	othersWroteAt time.Time

	sendErr      error
	sendFailures int
	sendAfter    time.Time
	claimsTurn   bool
	counted      Position // the version at which topKeys was counted in Redis
	topKeys      float64
	advances     Advances

	// For joins.
	opened       bool    // it has had the filter once
	lowerCase    *bool   // of the filter that it had first
	mustIdentify bool    // the connection has broken, as in a restart
	offLog       bool    // the cursor is not on the log
	planned      *Commit // comes before the next
	deletedAt    Stamp   // the cutoff of a Delete that it has seen
	brokeAt      brokenLog
	logIsUseless bool // it has no state to recover the meta hash from
	cancelled    bool // the fetch in progress
}

type appendKind int

const (
	queuedKeys appendKind = iota + 1
	claimedKeys
	lostKeys
)

// Hear takes a position that the bell has announced.
func (r *Replica) Hear(at Position) { r.heard = at }

// SetHearing says whether the bell can be heard.
func (r *Replica) SetHearing(hears bool) {
	r.mustIdentify = r.mustIdentify || r.hearsBell != hears
	r.hearsBell, r.behind = hears, r.behind || hears
}

// Sync asks for an exchange, and returns its number for [Replica.Synced].
func (r *Replica) Sync() uint64 {
	r.syncsWant = r.begun + 1
	return r.syncsWant
}

func (r *Replica) wanted() bool {
	return r.syncsWant > r.begun || r.behind || r.heard != Position{} && (r.copy == nil || r.heard != r.copy.cursor)
}

func (r *Replica) begin(now time.Time) progress {
	r.begun++
	r.lastBegan, r.heard, r.behind = now, Position{}, false
	return progress{r.begun, now}
}

// pollPeriod is the longest pause between exchanges.
func (r *Replica) pollPeriod() time.Duration {
	period := time.Second
	if r.hearsBell && r.slots[logSlot].err == nil {
		period = 3 * time.Second // it only has to notice a loss, which rings no bell
	}
	if bound := r.config.MaxStaleness; bound > 0 {
		period = min(period, bound*3/10)
	}
	return max(period, time.Millisecond)
}

// nextPoll comes early for the filter's deadline, since expiry rings no bell.
func (r *Replica) nextPoll(now Moment) time.Time {
	at := r.lastBegan.Add(r.pollPeriod())
	if deadline := r.copy.meta.Deadline; deadline != 0 {
		if expired := now.Local.Add(time.UnixMilli(deadline + 5).Sub(now.Redis)); expired.After(r.lastBegan) && expired.Before(at) {
			return expired
		}
	}
	return at
}

func (r *Replica) nextOnLog(now Moment) Action {
	if r.phase == joining {
		return r.nextJoin(now)
	}
	c := r.copy
	a := &Exchange{Known: c.meta}
	if r.due(r.sendAfter, now.Local) {
		if declaration := r.nextDeclaration(); declaration != nil {
			return declaration
		}
		if advance := r.prepareAppend(a, now); advance != nil {
			return advance
		}
	}
	// The bell announces an entry of its own too, often before the reply has come.
	if r.heard.Stamp <= c.cursor.Stamp && r.heard.Stamp != 0 && c.journal.has(r.heard) {
		r.heard = Position{}
	}
	// A filter that has just got a source has yet to learn which server it is on.
	r.behind = r.behind || c.meta.Scans.HasSource && r.server.Asked.IsZero() && r.slots[logSlot].err == nil
	news := r.goal != nil || r.behind || r.heard != Position{} && r.heard != c.cursor
	if a.Idle = a.Append == nil && !a.Count && !news && r.syncsWant <= r.begun; a.Idle && !r.due(r.nextPoll(now), now.Local) {
		return nil
	}
	// A lone writer need not read its own entry back. Among others it reads in the same round trip.
	if news || !r.hearsBell && !a.Idle || a.Append != nil && now.Local.Sub(r.othersWroteAt) < time.Second {
		a.Follow = new(c.cursor)
	}
	clockAge := auditPeriod
	if !a.Idle {
		clockAge = time.Second
	}
	a.Identify = r.server.Due(c.meta.Scans, now.Local, clockAge) || r.mustIdentify && c.meta.Scans.HasSource
	r.mustIdentify = false
	a.Time, a.progress = r.clock.Due(&c.meta.State, now.Local, clockAge), r.begin(now.Local)
	return a
}

// prepareAppend gives a something to append, or returns the commit that must come first.
func (r *Replica) prepareAppend(a *Exchange, now Moment) Action {
	c := r.copy
	queued, stored := r.Queue.Counts()
	if c.awaitsScan && r.claims.sent <= r.claims.decided {
		r.claims.fail(r.claims.end, ErrSuperseded) // the log can no longer decide them
	}
	canClaim := len(r.claims.list) > 0 && r.claims.list[0].after <= stored && c.current()
	canResend := len(c.lost) > 0 && len(c.former) == 0 && c.current() && c.cutoff() == c.meta.Cutoff && !r.config.ReadOnly
	if queued == stored && !canClaim && !canResend || c.cutoff() > c.meta.Cutoff {
		return nil // keys would go to a layer that a removal is about to drop
	}
	if r.writes = true; r.sourceView().hasNews(&c.meta) {
		return nil
	}
	top, topKeys := c.layer(c.meta.Top().ID), 0.0
	exact := top == nil || top.current() && len(top.waiting) == 0
	switch {
	case top == nil: // it has expired
	case exact:
		topKeys = top.bits.Keys()
	case r.counted != c.meta.Version:
		a.Count = true
		return nil
	default:
		topKeys = r.topKeys + float64(c.meta.Unsaved()/int64(c.meta.Spec.DigestBytes()))
	}
	room := c.meta.Room(topKeys, c.meta.Written, now)
	if r.goal == nil && (room.Need == FreshLayer || room.Need == LargerLayer && exact) {
		r.behind = true
		return &Commit{Edit: r.advances.Next(c.meta.Top(), room.Need, now.Local), Clock: r.clock}
	} else if room.Need != Nothing {
		return nil // the upkeep, the fetch or the log will change that
	}
	r.advances = Advances{}
	a.Append = &Append{Stamp: now.Stamp, Limit: room.Limit, Remember: c.meta.Remember(r.config.Grace, now)}
	switch r.claimsTurn = !r.claimsTurn; {
	case canResend:
		a.kind = lostKeys
		for _, e := range c.lost {
			a.Append.Digests = append(a.Append.Digests, e.digests[:min(len(e.digests), room.Keys-len(a.Append.Digests))]...)
		}
	case canClaim && (r.claimsTurn || queued == stored):
		a.kind, a.Append.Once = claimedKeys, true
		a.Append.Digests, a.Append.Tag = r.claims.next(room.Keys, stored)
		r.claims.inFlight = r.claims.decided + uint64(len(a.Append.Digests))
	default:
		a.kind, a.Append.Digests = queuedKeys, r.Queue.unsent(room.Keys)
	}
	packed := c.meta.Spec.Pack(nil, a.Append.Digests)
	a.Append.Packed = unsafe.String(unsafe.SliceData(packed), len(packed))
	r.sending = a.kind == queuedKeys
	return nil
}

func (r *Replica) exchanged(a *Exchange, now time.Time) {
	r.sending, r.mustIdentify = false, r.mustIdentify || a.Err != nil
	if a.Appended || a.Err != nil && !a.NotAppended {
		r.claims.sent = max(r.claims.sent, r.claims.inFlight)
	}
	r.claims.inFlight = 0
	r.claims.withdrawAbandoned()
	if a.Err != nil && a.Append != nil {
		// Redis may refuse writes and still serve reads, so the next exchange only reads.
		r.noteSendFailure(a.Err, now)
		a.Err, r.behind = nil, true
		return
	}
	if r.behind = r.behind || a.Err != nil; a.Err != nil || r.phase != following {
		return
	}
	c, m := r.copy, a.Meta
	r.clock.Note(a.Reading)
	r.server = r.server.Later(m.Server)
	r.clock.See(m.Head.Stamp, now)
	if a.Count {
		r.counted, r.topKeys = a.Known.Version, a.TopKeys
	}
	if a.Appended {
		r.appended(a, now)
	}
	if !m.Exists() {
		r.leaveLog(nil)
		r.offLog = r.offLog || m.Health != NoMeta
		return
	}
	if r.goal == nil {
		r.goal = &goal{a.progress, m}
	}
	r.checkGoal(a)
	for i := 0; i < len(a.Entries) && r.phase == following; i++ {
		r.apply(a.Entries[i], now)
		r.checkGoal(a)
	}
	stuck := a.Follow != nil && len(a.Entries) == 0 && c.cursor == *a.Follow
	if g := r.goal; g != nil && (stuck || c.cursor.Stamp >= g.meta.Head.Stamp) {
		if !c.caughtUp && m.Version == c.meta.Version && m.Health == Sound {
			r.brokeAt = brokenLog{m.Watermark, m.Version}
		}
		r.fallOffLog()
	}
}

func (r *Replica) noteSendFailure(err error, now time.Time) {
	r.sendAfter = now.Add(retry.Backoff(r.sendFailures))
	if r.sendFailures++; !errors.Is(err, ErrSuperseded) {
		r.sendErr, r.mustAudit = err, r.mustAudit || errors.Is(err, fault.ErrCorrupt)
		r.noteError(err, now)
	}
}

// appended applies an entry of its own, without waiting for the cursor. Only claims need their place in the log.
func (r *Replica) appended(a *Exchange, now time.Time) {
	c, digests := r.copy, a.Append.Digests
	e := a.GetAppendedEntry(&a.Reply)
	if e.Prev == c.cursor && len(a.Entries) == 0 {
		a.Entries = []Entry{e}
	}
	r.sendErr, r.sendFailures, r.workedAt, r.wrote = nil, 0, now, true
	if a.kind == claimedKeys {
		return
	}
	r.NoteWrite()
	c.take(e, digests, now)
	if c.ahead = append(c.ahead, e.At); a.kind == queuedKeys {
		r.Queue.acknowledge(len(digests))
		return
	}
	for n := len(digests); n > 0 && len(c.lost) > 0; {
		sent := min(n, len(c.lost[0].digests))
		if n, c.lost[0].digests = n-sent, c.lost[0].digests[sent:]; len(c.lost[0].digests) == 0 {
			c.journal.noteResent(c.lost[0].At, a.Known.Top().Until)
			c.lost = c.lost[1:]
		}
	}
	if len(c.lost) == 0 {
		c.unsettle() // which drops lostBits, and checks the rest again
		r.announce(Event{Kind: Repaired, Cause: LostEntries})
	}
}

// checkGoal notes that the cursor has reached an end of the log.
func (r *Replica) checkGoal(a *Exchange) {
	c := r.copy
	for r.goal != nil && c.cursor == r.goal.meta.Head {
		g := r.goal
		if g.meta.Version != c.meta.Version {
			r.fallOffLog() // the state that it has joined is on a lost tail
			return
		}
		c.meta, c.caughtUp, r.reached, r.goal = g.meta, true, g.progress, nil
		if g.number != a.number {
			r.goal = &goal{a.progress, a.Meta}
		}
	}
}

// apply takes the copy past one entry.
func (r *Replica) apply(e Entry, now time.Time) {
	c := r.copy
	c.pass()
	if e.State != nil && e.At.Stamp > c.meta.Version.Stamp {
		if e.State.Deleted || !joinable(e.State.Spec, c.meta.Spec) {
			r.fallOffLog()
			return
		}
		r.adopt(e, now)
	}
	c.cursor, r.lastEntryAt = e.At, now
	if i := slices.Index(c.ahead, e.At); i >= 0 {
		c.ahead = slices.Delete(c.ahead, 0, i+1)
		return
	}
	if e.State != nil {
		return
	}
	var digests []probe.Digest
	if e.Tag != "" {
		digests = c.unpack(e)
	}
	if first, own := r.claims.own(e, len(digests)); own {
		r.NoteWrite()
		if top := c.layer(e.Layer); top != nil && c.current() {
			r.claims.decide(first, digests, r.claimList(), top.bits)
			top.noteEntry(digests, e.At.Stamp)
			c.journal.add(e, top, now)
			return
		}
		r.claims.fail(first+uint64(len(digests)), ErrUndecided)
	}
	r.othersWroteAt = now
	c.take(e, digests, now)
}

func (r *Replica) adopt(e Entry, now time.Time) {
	c := r.copy
	r.claims.sent = 0 // an append that is not in the log by now will be refused
	r.claims.withdrawAbandoned()
	if e.State.Watermark != c.meta.Watermark {
		r.lastCheckpointAt = now
	}
	if last := e.State.Scans.Last; last != c.meta.Scans.Last && last.Ended != beforeAll {
		r.announce(Event{Kind: ScanEnded})
	}
	relayered := !slices.EqualFunc(c.meta.Layers, e.State.Layers, func(a, b Layer) bool { return a.ID == b.ID && a.Shape == b.Shape })
	c.adopt(*e.State, e.At)
	r.changed, r.sendAfter = r.changed || relayered, time.Time{}
	r.updateLayers(r.clock.At(now)) // later entries may be for a new layer
	if relayered {
		r.announce(Event{Kind: Relayered})
	}
}
