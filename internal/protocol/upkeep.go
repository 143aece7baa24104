package protocol

import (
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/retry"
)

// upkeep is the state of checkpoints, audits and repairs. One runs at a time.
type upkeep struct {
	lastEntryAt, lastCheckpointAt time.Time
	nextAudit, nextTidy           time.Time
	nextThorough, nextCall        time.Time
	audits                        int
	corruptLayerID                string // in which the last audit of a read-only replica has found corruption

	upkeepAfter    uint64 // the exchange that shows the result of the last commit
	called         bool   // another process has met damage
	mustCall       bool   // this one has, and cannot repair it
	mustAudit      bool   // a write has met damage
	mustCheckpoint bool
	wrote, leaving bool
	sending        bool // an append is reading the queue's memory

	falls atomic.Uint64 // off the log; a checkpoint reads it once it has its lease

	uploading   int
	uploads     []upload
	reloadCause Cause

	writeCount, replicationTarget, replicatedCount uint64 // count the writes that Redis has acknowledged
}

const (
	// auditPeriod is how often some replica checks the shards.
	auditPeriod = 8 * time.Second
	// smallAudit is the number of shards that cost less to check than a lease does to take.
	smallAudit = 4
	sweepEvery = 4 // audits
)

// HearCall takes another process's report of damage.
func (r *Replica) HearCall() { r.called, r.behind = true, true }

// nextUpkeep puts shards first: the other jobs need them whole.
func (r *Replica) nextUpkeep(now Moment) Action {
	if r.config.ReadOnly {
		return r.nextReadOnlyAudit(now)
	}
	if a := r.nextStartOver(now); a != nil {
		return a
	}
	if r.mustCall && r.dataErr != nil && r.due(r.nextCall, now.Local) {
		r.mustCall, r.nextCall = false, now.Local.Add(time.Second)
		return &CallForRepair{}
	}
	c := r.copy
	if r.phase != following || !c.caughtUp || r.reached.number < r.upkeepAfter || r.slots[logSlot].err != nil {
		return nil
	}
	if a := r.nextRewrite(now); a != nil {
		return a
	}
	if !c.current() {
		return nil
	}
	if a := r.nextRepair(); a != nil {
		return a
	}
	if a := r.nextAuditing(now); a != nil {
		return a
	}
	if a := r.nextCheckpoint(now); a != nil {
		return a
	}
	return r.nextTidying(now)
}

func (r *Replica) commit(edit Edit, job Job, event Event) *Commit {
	return &Commit{Edit: edit, Job: job, Clock: r.clock, event: event}
}

func (r *Replica) nextRewrite(now Moment) Action {
	c := r.copy
	var layers []Held
	for _, h := range c.layers {
		// Removed keys must not vanish from shards before Redis knows of the removal again.
		if h.damage.shards == nil || !h.current() || h.fetching || h.Born < c.cutoff() && c.cutoff() > c.meta.Cutoff {
			continue
		}
		if r.reached.number >= h.damage.exchange {
			layers = append(layers, Held{h.Layer, h.bits, h.damage.shards})
		}
	}
	if layers == nil {
		return nil
	}
	return &Rewrite{Meta: c.meta, Layers: layers, Now: now}
}

func (r *Replica) rewritten(a *Rewrite) {
	if a.Err != nil || r.copy == nil {
		return
	}
	for _, l := range a.Layers {
		if h := r.copy.layer(l.ID); h != nil && h.bits == l.Data {
			h.damage = damage{}
		}
	}
	r.announce(Event{Kind: Repaired, Cause: LostShards})
}

func (r *Replica) nextRepair() Action {
	c := r.copy
	if c.meta.Health != Sound || r.mustAudit || !c.owesKeys() && c.deadline == nil && c.cutoff() == c.meta.Cutoff &&
		!slices.ContainsFunc(c.layers, func(h *held) bool { return h.Born < c.meta.Cutoff }) {
		return nil
	}
	if repair, cause := c.repair(); cause != "" {
		r.uploading++
		commit := r.commit(repair.edit, RepairJob, Event{Kind: Repaired, Cause: cause})
		commit.uploads = true
		return commit
	}
	if c.meta.Top().Born < c.meta.Cutoff && len(c.lost) == 0 {
		return r.commit(Advance(c.meta.Top(), FreshLayer, 0), NoLease, Event{}) // the top layer cannot be dropped
	}
	return nil
}

func (r *Replica) nextAuditing(now Moment) Action {
	c := r.copy
	a := &Audit{Thorough: r.called && r.due(r.nextThorough, now.Local)}
	if !a.Thorough && !r.mustAudit && (r.closing || IsPastDeadline(c.meta.Deadline, now.Redis) || !r.due(r.nextAudit, now.Local)) {
		return nil
	}
	a.Meta, a.Layers, a.Now = c.meta, c.meta.Live(now), now
	shards := 0
	for _, l := range a.Layers {
		shards += int(l.Shards)
	}
	switch {
	case a.Thorough:
		// A reader may have found the log damaged, and a checkpoint makes it needless.
		a.Job, r.called, r.mustCheckpoint = RepairJob, false, c.meta.Unsaved() > 0
		r.nextThorough = now.Local.Add(time.Second + time.Duration(c.meta.Bytes()>>25)*time.Second)
	case r.mustAudit:
	case shards > smallAudit:
		a.Job, r.nextAudit = AuditJob, now.Local.Add(auditPeriod/4) // the lease sets the pace
		if a.LeaseLife = auditPeriod; c.meta.Deadline != 0 {
			a.LeaseLife = min(auditPeriod, time.UnixMilli(c.meta.Deadline).Sub(now.Redis))
		}
	default:
		r.nextAudit = now.Local.Add(auditPeriod)
	}
	a.Sweep, a.Headers = r.audits%sweepEvery == 0 && !r.closing, r.mustAudit
	return a
}

// nextReadOnlyAudit takes no lease and sweeps nothing, since those are writes.
func (r *Replica) nextReadOnlyAudit(now Moment) Action {
	c := r.copy
	if r.phase != following || !c.caughtUp || !c.current() || r.closing || IsPastDeadline(c.meta.Deadline, now.Redis) || !r.due(r.nextAudit, now.Local) {
		return nil
	}
	r.nextAudit = now.Local.Add(auditPeriod)
	return &Audit{Meta: c.meta, Layers: c.meta.Live(now), Now: now}
}

// reportCorruption is for a replica that cannot repair. A finding counts once two audits
// in a row have made it: the first may have met a layer that was just retired.
func (r *Replica) reportCorruption(a *Audit, now time.Time) {
	i := slices.IndexFunc(a.Damaged, func(shards []int) bool { return shards != nil })
	if i < 0 {
		r.corruptLayerID = ""
		return
	}
	if r.corruptLayerID == a.Layers[i].ID {
		r.noteError(a.Meta.Fail(fault.ErrCorrupt, "%d shards of layer %s are missing or altered, so new processes cannot open it; this read-only replica still has their keys",
			len(a.Damaged[i]), a.Layers[i].ID), now)
	} else {
		r.corruptLayerID, r.nextAudit = a.Layers[i].ID, now.Add(auditPeriod/4)
	}
}

func (r *Replica) audited(a *Audit, now time.Time) {
	if errors.Is(a.Err, ErrLeased) {
		a.Err = nil
		return
	}
	if a.Err != nil || r.copy == nil {
		return
	}
	if r.config.ReadOnly {
		r.reportCorruption(a, now)
		return
	}
	r.audits, r.mustAudit = r.audits+1, false
	for i, shards := range a.Damaged {
		if h := r.copy.layer(a.Layers[i].ID); h != nil && shards != nil && h.current() {
			h.damage = damage{shards: shards, exchange: r.Sync()}
		}
	}
	if a.NoLog && r.copy.meta.Version == a.Meta.Version {
		r.copy.meta.Health = NoLog
	}
}

// nextCheckpoint needs the cursor at an end of the log, whose Written is known.
func (r *Replica) nextCheckpoint(now Moment) Action {
	c := r.copy
	m, idle := &c.meta, now.Local.Sub(r.lastEntryAt)
	leaving := r.leaving && m.ShouldTrimAtClose()
	if m.Unsaved() > 0 || m.logIsLarge() {
		r.due(r.lastEntryAt.Add(idleLog), now.Local)
	}
	isMirrorDue := m.Mirror && r.wrote && m.Unsaved() > 0 && r.due(r.lastCheckpointAt.Add(MirrorPeriod), now.Local)
	if !leaving && !r.mustCheckpoint && !isMirrorDue && !m.checkpointDue(idle, now.Local.Sub(r.lastCheckpointAt)) || c.cursor != m.Head || len(c.ahead) > 0 {
		return nil
	}
	// After a failure or a call for repair the log may be corrupt, and the copy is not.
	fromLog := m.Mirror && m.hasFewUnsavedKeys() && m.Health == Sound && !r.mustCheckpoint && r.slots[upkeepSlot].err == nil
	r.mustCheckpoint, r.leaving = false, r.leaving && !leaving
	trimAll, event := leaving || idle >= idleLog && m.logIsLarge(), Event{Kind: Checkpointed}
	if m.Health == NoLog {
		event = Event{Kind: Repaired, Cause: LostLog}
	}
	a := &Commit{FromLog: fromLog, TrimAll: trimAll, Job: CheckpointJob, Clock: r.clock, event: event}
	var layers []Held
	for _, h := range c.layers {
		if shards := h.unsaved(); shards != nil {
			layers = append(layers, Held{h.Layer, h.bits, shards})
			layers[len(layers)-1].Through, a.saved = h.lastEntry, append(a.saved, h)
		}
	}
	save, falls := SaveLog(*m, layers, trimAll), r.falls.Load()
	a.Edit = func(c *Change) error {
		if r.falls.Load() != falls {
			return ErrUnchanged // the bits may have taken keys of a lost tail, which are being sent again
		}
		return save(c)
	}
	return a
}

// Tidy returns the edit that clears up an abandoned rebuild, or nil without a copy.
func (r *Replica) Tidy() Edit {
	if r.copy == nil {
		return nil
	}
	top := r.copy.layer(r.copy.meta.Top().ID)
	return tidy(r.copy.meta, r.copy.current() && top != nil && top.newestKey() == beforeAll)
}

func (r *Replica) nextTidying(now Moment) Action {
	m := &r.copy.meta
	if m.Rebuild.Owner == "" && !m.canRetire(now.Earliest) && !m.inTheFuture(m.Top(), now) || !r.due(r.nextTidy, now.Local) {
		return nil
	}
	r.nextTidy = now.Local.Add(time.Second)
	return r.commit(r.Tidy(), NoLease, Event{})
}

func (r *Replica) committed(a *Commit, now time.Time) {
	r.clock.Note(a.Reading)
	r.server = r.server.Later(a.Server)
	if r.upkeepAfter = r.Sync(); a.uploads {
		r.uploading--
	}
	if a.event.Kind == Repaired {
		r.keepUploads(a.Uploads)
	}
	if a.Job == CheckpointJob && !a.Committed && !errors.Is(a.Err, ErrLeased) && r.copy != nil {
		for _, h := range a.saved {
			r.copy.unannounced = append(r.copy.unannounced, unannounced{h, h.newestKey(), r.upkeepAfter})
		}
	}
	damaged := errors.Is(a.Err, fault.ErrCorrupt)
	switch {
	case a.Lost != nil && damaged:
		r.logIsUseless, a.Err = true, ErrSuperseded
	case a.Err != nil && a.slot == logSlot && r.phase == following:
		r.noteSendFailure(a.Err, now) // the log can still be followed
		a.Err = nil
	case a.Err != nil:
		r.mustAudit = r.mustAudit || damaged
	case a.Committed && a.event.Kind != "":
		r.announce(a.event)
	case !a.Committed && a.slot == logSlot:
		r.sendAfter = now.Add(retry.Backoff(r.sendFailures) / 5) // the log will show who was first
		r.sendFailures++
	case !a.Committed:
		a.Err = ErrSuperseded
	}
}

// NoteWrite counts a write that the cursor has passed, or that is listed in ahead.
func (r *Replica) NoteWrite() { r.writeCount++ }

// RequestReplication asks Redis's own replicas to confirm all writes so far. It returns a number for [Replica.Replicated].
func (r *Replica) RequestReplication() uint64 {
	r.replicationTarget = r.writeCount
	return r.replicationTarget
}

// Replicated answers a RequestReplication.
func (r *Replica) Replicated(target uint64) (bool, error) {
	if r.replicatedCount >= target {
		return true, nil
	}
	return r.permanentErr() != nil, r.permanentErr()
}

func (r *Replica) nextWait(Moment) Action {
	if c := r.copy; r.replicationTarget > r.replicatedCount && r.phase == following && !c.unsettled && !c.owesKeys() && len(c.ahead) == 0 {
		return &Replicate{At: c.cursor, Replicas: r.config.Replicas, writeCount: r.writeCount}
	}
	return nil
}

func (r *Replica) waited(a *Replicate) {
	if a.Err == nil {
		r.replicatedCount = a.writeCount
	} else {
		r.Sync() // the position may have been lost
	}
}
