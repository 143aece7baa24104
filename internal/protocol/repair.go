package protocol

import (
	"slices"

	"github.com/bloomsync/bloomsync/internal/layer"
)

// The edits with which a replica puts back what Redis has lost. Each holds only
// for the version that the replica has compared its copy with.

// lostLayer is bits that Redis lacks.
type lostLayer struct {
	Held
	newest Stamp  // of its keys
	into   string // the layer to merge Held.Shards into, or "" for one of its own
}

// removal is a Replace or Rebuild that a replica has seen and Redis has forgotten.
type removal struct {
	cutoff    Stamp
	spec      layer.Spec
	hadSource bool
}

// repair is all that one commit puts right.
type repair struct {
	version  Position
	layers   []lostLayer
	removal  removal // zero for none
	deadline *int64
	drop     []string // layers with only removed keys

	// Before many keys are merged into the top layer, a commit of its own lowers that
	// layer's capacity. Otherwise writers could fill it during the upload.
	reserveIn string
	capacity  uint64
}

func (r repair) edit(c *Change) error {
	if c.Base.Version != r.version || !c.Base.Exists() {
		return ErrSuperseded
	} else if err := c.Base.Check(); err != nil {
		return err
	}
	next := &c.Next
	if i := next.Index(r.reserveIn); i >= 0 {
		next.Layers[i].Capacity = r.capacity
	}
	if r.removal.cutoff > next.Cutoff {
		// The old layers stay until their newer keys have been carried over; see copy.droppable.
		next.Cutoff, next.Spec = r.removal.cutoff, r.removal.spec
		if r.removal.hadSource || c.Next.Scans.HasSource { // a scan may have relied on the old layers
			c.suspect(beforeAll, true)
		}
		if next.Rebuild.From <= next.Cutoff {
			next.Rebuild = Rebuild{}
		}
		for i := range next.Layers {
			if next.Layers[i].Born < next.Cutoff {
				next.Layers[i].Step = 0 // so that it sorts below the layers that are put back
			}
		}
	}
	if r.deadline != nil {
		next.Deadline = *r.deadline
	}
	for _, l := range r.layers {
		if len(l.Shards) > 0 {
			c.Recent = GapInRecent
		}
		if l.into == "" {
			c.putBack(l)
			continue
		}
		into := &next.Layers[next.Index(l.into)]
		if c.merge(into, l.Data, l.Shards, l.newest); l.Capacity > into.Capacity {
			into.Shape = l.Shape // it was reserved, or is a rebuild's layer that has now taken the scan
		}
	}
	next.Layers = slices.DeleteFunc(next.Layers, func(l Layer) bool { return slices.Contains(r.drop, l.ID) })
	return nil
}

// putBack uploads a lost layer under a new ID: shards under the old one may be
// half there, or being swept. It keeps its age, so that a removal still covers it.
func (c *Change) putBack(l lostLayer) {
	data := l.Data
	if l.newest == beforeAll {
		data = nil
	}
	born := max(l.Born, c.Next.Cutoff)
	if cutoff := c.Next.nextCutoff(); l.newest >= cutoff {
		born = max(born, cutoff)
	}
	c.add(l.Shape, data, l.newest).Born = born
	c.Retired = append(c.Retired, l.Layer)
}

// restore writes a whole copy in place of found.
func restore(found Meta, own State, scans Scans, layers []lostLayer) Edit {
	return func(c *Change) error {
		if c.Base.Version != found.Version || c.Base.Health != found.Health || c.Base.Head != found.Head || c.Base.Expiry != found.Expiry {
			return ErrSuperseded
		}
		c.start(State{Spec: own.Spec, Mirror: own.Mirror, Incomplete: own.Incomplete, Cutoff: own.Cutoff, Deadline: own.Deadline})
		if c.AtHead, c.Next.Scans, c.Recent = true, scans, GapInRecent; scans.HasSource {
			c.suspect(scans.Suspected, true) // only the source knows what others have added since
		}
		for _, l := range layers {
			c.putBack(l)
		}
		if len(layers) == 0 { // the window has passed them all
			c.add(own.Spec.FirstShape(c.Now.Redis), nil, beforeAll)
		}
		return nil
	}
}

// deleteAgain imposes a Delete that Redis has forgotten.
func deleteAgain(found Meta, cutoff Stamp) Edit {
	return func(c *Change) error {
		if c.Base.Head != found.Head {
			return ErrSuperseded
		}
		err := Delete(c)
		c.Next.Cutoff, c.AtHead = cutoff, true
		return err
	}
}

// RecoverMeta rewrites a lost meta hash from log, which is all of the log's entries.
func RecoverMeta(found Meta, log []Entry) Edit {
	return func(c *Change) error {
		if c.Base.Health != NoMeta || c.Base.Head != found.Head || len(log) > 0 && log[len(log)-1].At != found.Head {
			return ErrSuperseded
		}
		for _, e := range log {
			if e.State != nil {
				c.Next = *e.State
			}
		}
		if c.Next.Layers == nil {
			return c.Base.Check()
		}
		c.Next.Layers, c.Next.Written = slices.Clone(c.Next.Layers), c.Base.Written
		for _, e := range log {
			if e.At.Stamp > c.Next.Watermark.Stamp {
				c.Next.Written -= int64(len(e.Digests)) // which makes them count as unsaved
			}
		}
		c.Log, c.AtHead, c.Recent = RecoverLog, true, GapInRecent
		return nil
	}
}
