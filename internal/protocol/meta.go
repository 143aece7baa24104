package protocol

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
)

// Health says which of the meta hash and the log are there.
type Health string

// The values of Health.
const (
	Sound  Health = "sound"
	Absent Health = "absent" // neither is there
	NoLog  Health = "nolog"  // the state is known
	NoMeta Health = "nometa" // Head is the log's last entry, if it has one
)

// Meta is a filter's meta hash at one moment.
type Meta struct {
	State
	Name    string
	Health  Health
	Format  int
	Version Position // the entry that committed State
	Head    Position // the last entry
	Written int64    // the bytes ever appended
	Text    string   // State as Redis has it

	Server Identity // is asked for only if the filter has a source

	// A poll does not read these.
	Rebuilder string // who holds the lease on rebuilds
	Expiry    Expiry
}

// Expiry records a commit that has brought the deadline forward. It outlives
// the filter, so that a replica that missed the commit does not restore it.
type Expiry struct {
	Stamp    Stamp
	Deadline int64
	Text     string // as it is stored
}

// TombstoneLife is how long Redis remembers a Delete or an Expiry. A replica that
// has been out of touch for longer restores nothing.
const TombstoneLife = 24 * time.Hour

// Exists reports whether Meta describes a filter.
func (m *Meta) Exists() bool { return (m.Health == Sound || m.Health == NoLog) && !m.Deleted }

// Vacant reports whether the name is free: unused, expired or deleted.
func (m *Meta) Vacant() bool { return m.Health == Absent || m.Deleted }

// Unsaved is the bytes of log that the shards may lack.
func (m *Meta) Unsaved() int64 { return m.Written - m.State.Written }

// needsMigration reports whether a writer must commit before it appends. In format 1 the
// shards of a mirrored filter are never behind its log, and its readers rely on that.
func (m *Meta) needsMigration() bool { return m.Mirror && m.Format == 1 }

// Check returns an error unless the meta hash and the log are both in order.
func (m *Meta) Check() error {
	switch {
	case m.Vacant():
		return fault.New(fault.ErrNotFound, "%q", m.Name)
	case m.Health == NoMeta:
		return m.Fail(fault.ErrCorrupt, "its meta hash is missing or altered")
	case m.Health == NoLog:
		return m.Fail(fault.ErrCorrupt, "its log is missing or altered")
	}
	return nil
}

// Fail returns an error of a kind that names the filter.
func (m *Meta) Fail(kind error, format string, args ...any) error {
	return fault.New(kind, "%q: %w", m.Name, fmt.Errorf(format, args...))
}

// writtenSince reports whether the filter may have a key stamped at or after s.
func (m *Meta) writtenSince(s Stamp) bool {
	return m.Unsaved() > 0 && m.Head.Stamp >= s || slices.ContainsFunc(m.Layers, func(l Layer) bool { return l.newestSaved() >= s })
}

// rebuilding reports whether the rebuild that the state marks still holds its lease.
func (m *Meta) rebuilding() bool { return m.Rebuild.Owner != "" && m.Rebuilder == m.Rebuild.Owner }

// Wish is what the caller of Open needs of a filter, whoever has created it.
type Wish struct {
	Create   *Creation // nil to never create the filter
	Integers bool
	Mirror   bool
	// LowerCase is nil for either. An open handle keeps to what it has found, since its caller converts keys by that.
	LowerCase *bool
}

// Grants refuses a filter that would keep keys otherwise than the caller expects. The capacity may differ.
func (m *Meta) Grants(w Wish) error {
	describe := func(window time.Duration) string {
		if window == 0 {
			return "no window"
		}
		return "a window of " + window.String()
	}
	switch {
	case w.Create != nil && w.Create.Spec.Window != m.Spec.Window:
		return m.Fail(fault.ErrMismatch, "the stored filter has %s, and CreateIfMissing asks for %s", describe(m.Spec.Window), describe(w.Create.Spec.Window))
	case w.Create != nil && !w.Create.Incomplete && m.Spec.Rate > w.Create.Spec.Rate: // OpenFrom rebuilds instead
		return m.Fail(fault.ErrMismatch, "the stored filter has a false positive rate of %v, and CreateIfMissing asks for %v", m.Spec.Rate, w.Create.Spec.Rate)
	case w.LowerCase != nil && *w.LowerCase != m.Spec.LowerCase():
		return m.Fail(fault.ErrMismatch, "the filter has changed between keys in lower case and keys as they are; open it again")
	case w.Mirror && !m.Mirror:
		return m.Fail(fault.ErrMismatch, "the stored filter is not mirrored, and Mirror asks for one that is; see StartMirroring")
	}
	return m.Spec.CheckKeys(w.Integers)
}

var (
	// ErrSuperseded means that work was in vain because the filter has moved on. It is no failure.
	ErrSuperseded = errors.New("bloomsync: the filter has changed meanwhile")
	// ErrLeased means that another process is doing the work.
	ErrLeased = errors.New("bloomsync: another process holds the lease")
)

// Permanent reports whether only a person can be expected to put err right.
func Permanent(err error) bool {
	return fault.IsAny(err, fault.ErrNotFound, fault.ErrMismatch, fault.ErrVersion, fault.ErrTooLarge)
}

// AboutData reports whether err is a finding about the filter, not about the connection.
func AboutData(err error) bool { return Permanent(err) || errors.Is(err, fault.ErrCorrupt) }
