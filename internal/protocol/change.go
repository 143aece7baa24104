package protocol

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// Edit is one change of state. It fills in c.Next from c.Base, and may be run
// again on a newer Base.
type Edit func(c *Change) error

// ErrUnchanged ends an Edit that has nothing to do.
var ErrUnchanged = errors.New("nothing to change")

// LogAction is what a commit does to the log.
type LogAction string

// The log actions.
const (
	KeepLog    LogAction = ""
	RestartLog LogAction = "restart" // the shards hold everything
	DeleteLog  LogAction = "delete"
	RecoverLog LogAction = "recover" // keep it, though the meta hash is lost
)

// Write is bits to put in Redis before the commit.
type Write struct {
	Layer              // with the marks that its shards have now
	Data   *layer.Bits // nil for an empty new layer
	New    bool
	Shards []int // that get bits of Data
	// For a layer that exists: the marks to raise all its shards to.
	Through, Merged Stamp
}

// Upload is bits that a commit has put in a layer. Their author need not read them back.
type Upload struct {
	ID             string
	Data           *layer.Bits
	Shards         []int // of Data, if the layer is not new
	Over, Revision Stamp // the layer's revision before and after
	New            bool
}

// Change is one run of an Edit. Whoever carries it out does the Writes and then
// commits Next with one log entry, so an interrupted one changes nothing that readers need.
type Change struct {
	Base Meta
	Now  Moment

	Next        State
	Recent      RecentAction
	RecentUntil int64 // if set, the recent list's new expiry
	Writes      []Write
	Uploads     []Upload
	Log         LogAction
	TrimBelow   Position // if set
	Anchor      Position // if set, it must be in the log
	AtHead      bool     // nothing may have been appended since Base
	Retired     []Layer  // layers whose shards can go

	// Kept over runs, so that a conflict repeats no transfer.
	nextID  uint64
	created map[creation]Layer
	merged  map[merger]Stamp
	began   time.Time // what a TTL counts from
}

type creation struct {
	data *layer.Bits
	nth  int // of those with the same data
	probe.Hasher
	probe.Geometry
}

type merger struct {
	data    *layer.Bits
	layerID string
}

// NewChange names new layers from a random number.
func NewChange(random uint64) *Change {
	return &Change{nextID: random, created: map[creation]Layer{}, merged: map[merger]Stamp{}}
}

// Run runs edit on base. The Writes of earlier runs must have been done.
func (c *Change) Run(edit Edit, base Meta, now Moment) error {
	now.Stamp = max(now.Stamp, base.Head.Stamp+1)
	*c = Change{Base: base, Now: now, Next: base.State, nextID: c.nextID, created: c.created, merged: c.merged, began: c.began}
	c.Next.Layers = slices.Clone(base.Layers)
	if c.began.IsZero() {
		c.began = now.Redis
	}
	if err := edit(c); err != nil {
		return err
	}
	c.retireExpired()
	c.Next.keepLiveLayerOnTop()
	if c.Recent == GapInRecent && c.Next.Scans.Grace.coversAll() {
		c.Recent = KeepRecent // a rebuild should wait for the stated period, and no longer
	}
	if c.Next.Deadline != base.Deadline {
		c.RecentUntil = c.Next.expiryBy(now.Latest.Add(RecentLife))
	}
	c.Retired = slices.DeleteFunc(slices.Concat(base.Layers, c.Retired), func(l Layer) bool { return c.Next.Index(l.ID) >= 0 })
	if err := c.Next.Spec.Validate(c.Next.Shapes()); err != nil && !c.Next.Deleted {
		return fmt.Errorf("bloomsync: refusing to store a filter of %d layers: %w", len(c.Next.Layers), err)
	}
	return nil
}

// Redo has a later run make w again, since it was cut short.
func (c *Change) Redo(w Write) { delete(c.merged, merger{w.Data, w.ID}) }

// Expiry says what the commit does to the record of an early deadline: write it, remove it, or neither.
func (c *Change) Expiry() (write, remove bool) {
	old, next := c.Base.Deadline, c.Next.Deadline
	if !c.Base.Exists() || c.Next.Deleted || next == old {
		return false, false
	}
	recorded := old != 0 && c.Base.Expiry.Deadline == old
	return next != 0 && (old == 0 || next < old || recorded), next == 0 && recorded
}

func (c *Change) deadline(ttl time.Duration) int64 {
	if ttl == 0 {
		return 0
	}
	return c.began.Add(ttl).UnixMilli()
}

// start drops the state for a new one, with no layers yet. It keeps Scans.
func (c *Change) start(s State) {
	s.Cutoff, s.Scans = max(s.Cutoff, c.Base.Cutoff), c.Next.Scans
	c.Next = s
	c.restartLog()
}

func (c *Change) restartLog() {
	c.Log = RestartLog
	c.Next.Watermark, c.Next.Written, c.Next.Retained = Position{}, c.Base.Written, 0
}

// add appends a layer with the bits of data, or an empty one if data is nil. Its
// keys count as written at stamp newest.
func (c *Change) add(shape layer.Shape, data *layer.Bits, newest Stamp) *Layer {
	key := creation{data, 0, c.Next.Spec.Hasher, shape.Geometry}
	for c.created[key].ID != "" && c.Next.Index(c.created[key].ID) >= 0 {
		key.nth++
	}
	l, done := c.created[key]
	if !done {
		c.nextID++
		l = Layer{ID: fmt.Sprintf("%0*x", IDLength, c.nextID), Shape: shape}
		if data != nil {
			l.Merged = c.Now.Stamp
		}
		c.created[key], c.Writes = l, append(c.Writes, Write{Layer: l, Data: data, New: true, Shards: AllShards(l.Geometry)})
	}
	l.Shape, l.Born = shape, AtCommit
	if data != nil {
		l.Revision = max(newest, 1)
		c.Uploads = append(c.Uploads, Upload{ID: l.ID, Data: data, Revision: l.Revision, New: true})
	}
	c.Next.Layers = append(c.Next.Layers, l)
	return &c.Next.Layers[len(c.Next.Layers)-1]
}

// merge ORs some shards of data into l, which is one of Next's. Their keys count as written at stamp newest.
func (c *Change) merge(l *Layer, data *layer.Bits, shards []int, newest Stamp) {
	key := merger{data, l.ID}
	if c.merged[key] == 0 {
		c.merged[key] = c.Now.Stamp
		c.Writes = append(c.Writes, Write{Layer: *l, Data: data, Shards: shards, Merged: c.Now.Stamp})
	}
	over := l.Revision
	l.Merged, l.Revision = max(l.Merged, c.merged[key]), max(newest, over+1)
	c.Uploads = append(c.Uploads, Upload{ID: l.ID, Data: data, Shards: shards, Over: over, Revision: l.Revision})
}

// AllShards lists the shards of g.
func AllShards(g probe.Geometry) []int {
	shards := make([]int, g.Shards)
	for i := range shards {
		shards[i] = i
	}
	return shards
}

// crowdedLayers is far more than a window needs. Past it, Redis's clock has been ahead for good.
const crowdedLayers = 100

// retireExpired sorts the layers and drops those that the window has passed,
// but for those of the last period: a state is never empty.
func (c *Change) retireExpired() {
	s, now := &c.Next, c.Now.Earliest
	if len(s.Layers) > crowdedLayers {
		now = c.Now.Redis
	}
	slices.SortStableFunc(s.Layers, func(a, b Layer) int { return a.Compare(b.Shape) })
	for s.canRetire(now) {
		s.Layers = s.Layers[1:]
	}
}

// keepLiveLayerOnTop keeps new keys out of a layer that a repair has put back and that a rebuild will drop.
func (s *State) keepLiveLayerOnTop() {
	for i, l := range slices.Backward(s.Layers) {
		if s.Rebuild.Owner != "" && l.Born >= s.Rebuild.From {
			l.Step = s.Top().Step
			s.Layers = append(slices.Delete(s.Layers, i, i+1), l)
			return
		}
	}
}

func (s *State) canRetire(now time.Time) bool {
	return len(s.Layers) > 0 && s.Layers[0].Until < s.Top().Until && s.Spec.HasExpired(s.Layers[0].Shape, now)
}

// NewLayers returns the layers of Next that were uploaded for it.
func (c *Change) NewLayers() []Layer {
	if c.Log == RecoverLog {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(c.Next.Layers), func(l Layer) bool { return c.Base.Index(l.ID) >= 0 })
}
