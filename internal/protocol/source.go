package protocol

import (
	"encoding/json"
	"time"
)

// A filter that OpenFrom has opened has a source, such as a table, which is the
// authority on its keys. Whenever Redis may have lost writes, such a filter is
// marked incomplete, and only a scan of the source completes it.

// Scans is what Redis remembers of a filter's source.
type Scans struct {
	HasSource bool `json:"source,omitempty"`
	// Server is the Identity.ID under which every possible loss has been accounted for.
	Server string `json:"server,omitempty"`
	// Suspected is when a possible loss was last noticed. An earlier scan completes nothing.
	Suspected Stamp `json:"suspected,omitempty"`
	// Again is when to scan once more, for writers that were cut off during the loss.
	Again Stamp `json:"again,omitempty"`
	Grace Grace `json:"grace,omitzero"` // the longest that a handle has stated
	// RecentFrom is the start of the last rebuild that had a grace period of its own. Earlier keys are no longer recent.
	RecentFrom Stamp `json:"recentFrom,omitempty"`

	Last     Scanned `json:"last,omitzero"`
	Failures int     `json:"failures,omitempty"` // in a row
	Built    Scanned `json:"built,omitzero"`     // the last first fill or rebuild; Keys is the filter's, and Took only a rebuild's
}

// Scanned describes a scan that has ended.
type Scanned struct {
	Ended Stamp         `json:"ended"`
	Took  time.Duration `json:"took,omitempty"`
	Keys  uint64        `json:"keys,omitempty"`
}

func (s Scans) isValid() bool {
	return s.Failures >= 0 && s.Grace.Period >= 0 && s.Grace.Period <= LongestGrace
}

// ParseScans reads the field in which format 1 stores Scans. It takes invalid text for none, which leads to a scan.
func ParseScans(text string) (s Scans) {
	if json.Unmarshal([]byte(text), &s) != nil || !s.isValid() {
		return Scans{}
	}
	return s
}

// Grace is the longest time from a key's Add until a scan can see it, if a caller has stated one.
type Grace struct {
	Stated bool          `json:"stated"`
	Period time.Duration `json:"period"`
	Mixed  bool          `json:"mixed,omitempty"` // another writer has stated none, and relies on the default
}

const (
	defaultGrace = 5 * time.Second
	// LongestGrace bounds how long a stored period can hold up a scan.
	LongestGrace = 24 * time.Hour
)

// Wait is how long a scan waits.
func (g Grace) Wait() time.Duration {
	if g.coversAll() {
		return g.Period
	}
	return max(g.Period, defaultGrace)
}

func (g Grace) coversAll() bool { return g.Stated && !g.Mixed }

// OfWriter is what a handle that has stated g declares once it writes.
func (g Grace) OfWriter() Grace { return Grace{g.Stated, g.Period, !g.Stated} }

func (g Grace) orLonger(other Grace) Grace {
	stated := g.Stated || other.Stated
	return Grace{stated, max(g.Period, other.Period), stated && (g.Mixed || other.Mixed)}
}

// Identity tells one life of a Redis master from the next: its ID changes with
// every restart and failover. The ID is empty if the server does not tell.
type Identity struct {
	ID    string
	Asked time.Time // zero if it has not been
}

// Later returns the newer of two readings.
func (i Identity) Later(other Identity) Identity {
	if other.Asked.After(i.Asked) {
		return other
	}
	return i
}

// Due reports whether to ask again, for a filter with these scans. age is how old a reading may be.
func (i Identity) Due(s Scans, now time.Time, age time.Duration) bool {
	return s.HasSource && (i.IsOlderThan(age, now) || s.missed(i))
}

// IsOlderThan reports whether i was read more than age ago, or a minute if the server has no ID.
func (i Identity) IsOlderThan(age time.Duration, now time.Time) bool {
	if i.ID == "" {
		age = time.Minute // each refusal goes to Redis's ACL log
	}
	return now.Sub(i.Asked) > age
}

// missed reports whether a restart or failover has not been accounted for.
func (s Scans) missed(server Identity) bool {
	return s.HasSource && server.ID != "" && server.ID != s.Server
}

// NeedsScan reports whether a "no" must wait for a scan.
func (m *Meta) NeedsScan() bool { return m.Incomplete || m.Scans.missed(m.Server) }

// sourceView is what a process knows about a filter's source.
type sourceView struct {
	grace       Grace // that it has stated
	canScan     bool
	hadSource   bool  // the filter had one before Redis lost writes
	lostThrough Stamp // Redis has lost writes from up to this stamp
}

// suspects reports whether v knows of a possible loss that m has not accounted for.
func (v sourceView) suspects(m *Meta) bool {
	s := m.Scans
	return m.Spec.Window == 0 && (v.canScan && !s.HasSource || s.missed(m.Server) || v.knowsOfLoss(m))
}

// A removal, or a suspicion, from after the lost writes has dealt with them.
func (v sourceView) knowsOfLoss(m *Meta) bool {
	return (v.hadSource || m.Scans.HasSource) && v.lostThrough != beforeAll && max(m.Scans.Suspected, m.Cutoff) <= v.lostThrough
}

// hasNews reports whether declare would change m.
func (v sourceView) hasNews(m *Meta) bool {
	return m.Health == Sound && !m.Deleted && v.suspects(m) || m.NeedsDeclaration(v.grace)
}

// NeedsDeclaration reports whether [Declare] would change m.
func (m *Meta) NeedsDeclaration(g Grace) bool {
	lacksGrace := m.Scans.Grace.orLonger(g) != m.Scans.Grace && m.Spec.Window == 0
	return m.Check() == nil && (lacksGrace || g != Grace{} && m.needsMigration())
}

// declare is the Edit that stores what v knows.
func (v sourceView) declare(c *Change) error {
	base := &c.Base
	if !v.hasNews(base) {
		return ErrUnchanged
	}
	c.Next.Scans.Grace = c.Next.Scans.Grace.orLonger(v.grace)
	if v.suspects(base) {
		// The first mark has no server, and its author fills that in at once. Any later, it may be another's.
		justMarked := base.Scans.Server == "" && c.Now.Stamp < base.Scans.Suspected.Add(time.Second)
		c.suspect(v.lostThrough, v.knowsOfLoss(base) || base.Scans.missed(base.Server) && !justMarked)
	}
	return nil
}

// Declare precedes a writer's appends. It stores its grace period, unless a longer one is there, and like any commit raises the format.
func Declare(g Grace) Edit { return sourceView{grace: g}.declare }

// suspect marks the filter incomplete, as of a stamp above after. With again, a second scan is to follow.
func (c *Change) suspect(after Stamp, again bool) {
	s := &c.Next.Scans
	c.Next.Incomplete, s.HasSource, s.Suspected = true, true, max(c.Now.Stamp, after+1)
	if c.Base.Server.ID != "" {
		s.Server = c.Base.Server.ID
	}
	if again {
		// By then a deposed master has stopped taking writes, and their rows are committed.
		s.Again = s.Suspected.Add(JournalAge + s.Grace.Wait())
	}
}
