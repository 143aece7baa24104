package protocol

import (
	"errors"
	"slices"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// When a replica scans its source.

// RebuildPolicy is converted from bloomsync.RebuildPolicy, which documents it.
type RebuildPolicy struct {
	Age    time.Duration
	Layers int
	Rate   float64
}

// scanner is the state of that decision.
type scanner struct {
	server Identity

	suspected   Stamp
	suspectedAt time.Time // when this replica first saw that stamp; other clocks may be wrong

	// What the filter must meet once, after the start.
	startingScan Scanned // the last one when the filter was first seen
	hasSeenScan  bool    // a later one has succeeded
	hasMetRate   bool    // the filter has had the rate that Create asks for

	writes       bool // it has had keys to append
	inBackground bool
	scanFailures int
	scanAfter    time.Time

	damagedAt      time.Time // since when dataErr has been damage, with no commit
	damagedVersion Position
}

// RepairPatience is how long live replicas get to repair damage.
const RepairPatience = 3 * time.Second

func (r *Replica) sourceView() sourceView {
	if r.config.ReadOnly {
		return sourceView{} // it could never tell the others, and so would wait for ever
	}
	grace := r.config.Grace
	if r.writes {
		grace = grace.OfWriter()
	}
	return sourceView{grace, r.config.CanScan, r.copy.hadSource, r.copy.lostThrough}
}

// watchSource keeps the copy from saying "no" between a possible loss and the end of the scan.
func (r *Replica) watchSource(now time.Time) {
	c := r.copy
	c.meta.Server = r.server
	s, suspects := c.meta.Scans, r.sourceView().suspects(&c.meta)
	if r.suspectedAt.IsZero() {
		r.startingScan = s.Last
	}
	r.hasSeenScan = r.hasSeenScan || s.Last.Ended > r.startingScan.Ended && s.Failures == 0
	r.hasMetRate = r.hasMetRate || r.config.Create == nil || c.meta.Spec.Rate <= r.config.Create.Spec.Rate
	if c.meta.Incomplete || suspects || r.distrustsStart() {
		c.awaitsScan = true
	} else if c.current() && c.caughtUp {
		c.awaitsScan = false
	}
	if !suspects { // if Redis goes back past s.Suspected, that is a loss too
		c.hadSource, c.lostThrough = s.HasSource, max(c.lostThrough, s.Suspected-1)
	}
	if s.Suspected != r.suspected || r.suspectedAt.IsZero() {
		r.suspected, r.suspectedAt = s.Suspected, now
	}
}

// isBlind reports whether Redis gives no sign of restarts and failovers.
func (r *Replica) isBlind() bool { return r.server.ID == "" && !r.server.Asked.IsZero() }

// distrustsStart reports whether writes may have been lost, unseen, before this replica began.
// It is not stored, or every start would make all other processes fail open too.
func (r *Replica) distrustsStart() bool { return r.config.CanScan && r.isBlind() && !r.hasSeenScan }

// nextDeclaration comes before any append, so that no key relies on a grace period that is not stored.
func (r *Replica) nextDeclaration() Action {
	if !r.writes {
		queued, _ := r.Queue.Counts()
		r.writes = queued+r.claims.end > 0
	}
	v := r.sourceView()
	if r.config.ReadOnly || !v.hasNews(&r.copy.meta) || r.reached.number < r.upkeepAfter || r.copy.cutoff() > r.copy.meta.Cutoff {
		return nil
	}
	r.behind = true
	return &Commit{Edit: v.declare, Clock: r.clock}
}

func (r *Replica) noteDamage(version Position, now time.Time) {
	if r.damagedAt.IsZero() || version != r.damagedVersion {
		r.damagedAt, r.damagedVersion = now, version
	}
}

// nextStartOver gives up on damage that nobody has repaired: the source has every key.
func (r *Replica) nextStartOver(now Moment) Action {
	if !r.config.CanScan || !errors.Is(r.dataErr, fault.ErrCorrupt) || r.damagedAt.IsZero() || !r.due(r.damagedAt.Add(RepairPatience), now.Local) {
		return nil
	}
	with := r.config.Create
	if r.canRestore() {
		with = &Creation{Settings{Mirror: r.copy.meta.Mirror}, r.copy.settled.Spec, true}
	}
	r.damagedAt = time.Time{}
	return r.commit(startOver(r.damagedVersion, with), RepairJob, Event{Kind: Repaired, Cause: StartedOver})
}

// ScanKind says what to do with a scan.
type ScanKind int

// The kinds of scan.
const (
	NoScan      ScanKind = iota
	FirstFill            // upload it as the filter's first layer
	Rescan               // add the keys that the filter lacks
	AutoRebuild          // rebuild the filter
)

// ScanPlan is a scan that is due.
type ScanPlan struct {
	Kind   ScanKind
	Base   Meta
	Stored *probe.Group // for a Rescan: keys that these have need no adding
	Resize Resize       // for an AutoRebuild
}

// ScanInBackground lets Next ask for scans. Until then the caller of Open does them.
func (r *Replica) ScanInBackground() { r.inBackground = true }

func (r *Replica) nextScan(now Moment) Action {
	if r.DueScan(now.Local).Kind == NoScan || !r.inBackground {
		return nil
	}
	return &ScanSource{}
}

// DueScan returns the scan that is due at our time now, if any. Whoever takes the
// lease must ask again, after a Sync: another process may have been first.
func (r *Replica) DueScan(now time.Time) ScanPlan {
	c := r.copy
	if !r.config.CanScan || r.closing || r.phase != following || !c.caughtUp || c.unsettled || c.owesKeys() ||
		c.meta.Spec.Window != 0 || c.cutoff() > c.meta.Cutoff || r.sourceView().suspects(&c.meta) {
		return ScanPlan{}
	}
	plan, s, stamp := ScanPlan{Base: c.meta}, c.meta.Scans, r.clock.At(now).Stamp
	when := func(at Stamp) time.Time { return now.Add(at.Time().Sub(stamp.Time())) }
	switch {
	case r.inBackground && (!r.due(r.scanAfter, now) || !r.due(when(s.Last.Ended.Add(r.scanBackoff(s.Failures))), now)):
	case (c.meta.Incomplete || r.distrustsStart()) && !r.due(r.suspectedAt.Add(s.Grace.Wait()), now):
	case c.meta.Incomplete && !slices.ContainsFunc(c.meta.Layers, func(l Layer) bool { return l.Step == 0 }):
		plan.Kind = FirstFill
	case c.meta.Incomplete || r.distrustsStart() || s.Again != beforeAll && r.due(when(s.Again), now):
		plan.Kind, plan.Stored = Rescan, &probe.Group{Hasher: c.meta.Spec.Hasher}
		for _, h := range c.layers {
			if h.loaded && h.Born >= c.meta.Cutoff {
				plan.Stored.Tables = append(plan.Stored.Tables, h.bits.Table())
			}
		}
	case !r.hasMetRate || r.config.Policy.Age > 0 && r.due(when(s.Built.Ended.Add(r.config.Policy.Age)), now) ||
		r.outgrown() && r.due(when(s.Built.Ended.Add(rest(s.Built))), now):
		plan.Kind = AutoRebuild
		if asked := r.config.Create; asked != nil {
			plan.Resize = Resize{Capacity: asked.Spec.Capacity, Rate: asked.Spec.Rate, OrMore: true}
		}
		if _, err := plan.Resize.Of(c.meta.Spec); errors.Is(err, fault.ErrMismatch) && !r.hasMetRate { // it needs wider digests
			plan.Resize.Rehash = &Rehash{c.meta.Spec.Hash.Algorithm, c.meta.Spec.Seed}
		}
	}
	return plan
}

// outgrown reports whether the layers or the rate call for a rebuild. One that has not
// helped, as with a filter that may not grow, is repeated only after a tenth more keys.
func (r *Replica) outgrown() bool {
	c, p := r.copy, r.config.Policy
	if p.Layers == 0 && p.Rate == 0 || c.meta.Rebuild.Owner != "" || !c.current() {
		return false
	}
	if c.statsAt != c.cursor {
		shapes, keys := make([]layer.Shape, len(c.layers)), make([]float64, len(c.layers))
		for i, h := range c.layers {
			shapes[i], keys[i] = h.Shape, h.bits.Keys()
		}
		c.stats, c.statsAt = c.meta.Spec.ModelStats(shapes, keys), c.cursor
	}
	built := c.meta.Scans.Built.Keys
	return c.stats.EstimatedKeys > built+built/10 && (p.Layers > 0 && c.stats.Layers > p.Layers || p.Rate > 0 && c.stats.FalsePositiveRate > p.Rate)
}

// rest is the pause after a rebuild, so that one that is called for again and again leaves the source mostly alone.
func rest(built Scanned) time.Duration {
	if built.Took == 0 {
		return 0
	}
	return max(time.Minute, 20*built.Took)
}

// scanBackoff is the pause after some failed scans in a row. It is short while lookups wait.
func (r *Replica) scanBackoff(failures int) time.Duration {
	if failures == 0 {
		return 0
	}
	longest := 10 * time.Minute
	if r.copy != nil && r.copy.awaitsScan {
		longest = 15 * time.Second
	}
	return min(time.Second<<min(failures-1, 10), longest)
}

// scanned keeps a count of its own, for when Redis does not take the record of a failure.
func (r *Replica) scanned(a *ScanSource, now time.Time) {
	if a.Err == nil {
		r.scanFailures = 0
	} else if a.Began {
		// One interruption is to be expected in a failover.
		if r.scanFailures++; r.scanFailures > 1 || !errors.Is(a.Err, fault.ErrInterrupted) {
			r.scanAfter = now.Add(r.scanBackoff(r.scanFailures))
		}
	}
}

// AwaitedScan answers an OpenFrom: it returns once the filter is complete, or a scan is due.
func (r *Replica) AwaitedScan(now time.Time) (done, due bool, err error) {
	if err := r.permanentErr(); err != nil {
		return true, false, err
	}
	if r.copy != nil && r.copy.meta.Spec.Window != 0 {
		return true, false, ErrWindowed
	}
	if r.phase == following && r.dataErr == nil && !r.copy.awaitsScan && r.hasMetRate {
		return true, false, nil
	}
	due = r.DueScan(now).Kind != NoScan
	return due, due, nil
}

// Interrupts returns an error once Redis may have lost writes since base, from which a scan began.
func (r *Replica) Interrupts(base Meta) error {
	if r.copy != nil && r.copy.meta.Scans.Suspected > base.Scans.Suspected {
		return base.lossDuringScan()
	}
	return nil
}

// Describe fills in what the edit that ends a scan needs to know of the copy. A second
// call, after [ReserveFor], brings it up to date.
func (r *Replica) Describe(scan *Scan) {
	earlier := scan.KeysBeside
	scan.KeysBeside = map[string]float64{}
	if r.copy == nil {
		return
	}
	for _, h := range r.copy.layers {
		if _, seen := earlier[h.ID]; earlier != nil && !seen {
			continue // no room has been reserved in it
		}
		if h.current() && scan.List != nil && h.Geometry == scan.Layers[0].Geometry {
			first := scan.Layers[0].Data
			scan.KeysBeside[h.ID] = unionKeys(h.Geometry, h.bits, first) - first.Keys()
		}
	}
}
