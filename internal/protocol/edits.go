package protocol

import (
	"slices"
	"time"

	"github.com/bloomsync/bloomsync/internal/layer"
)

// The edits that users ask for, and the one that makes room.

// Settings are the choices of whoever writes a filter.
type Settings struct {
	TTL    time.Duration // 0 for none, or to keep the present one
	Mirror bool
}

// Creation describes a filter to create where there is none.
type Creation struct {
	Settings
	Spec       layer.Spec
	Incomplete bool
}

// Create makes an empty filter if the name is free.
func Create(with Creation) Edit {
	return func(c *Change) error {
		if !c.Base.Vacant() {
			return ErrUnchanged
		}
		c.Next.Scans = Scans{}
		if c.create(with); with.Incomplete {
			c.suspect(beforeAll, false)
		}
		return nil
	}
}

func (c *Change) create(with Creation) {
	c.start(State{Spec: with.Spec, Mirror: with.Mirror, Incomplete: with.Incomplete, Deadline: c.deadline(with.TTL)})
	shape := with.Spec.FirstShape(c.Now.Redis)
	if with.Incomplete {
		shape = with.Spec.RebuildShape(shape, with.Spec)
	}
	c.add(shape, nil, beforeAll)
}

func (c *Change) startWith(list *layer.List, s Settings, cutoff Stamp) {
	c.start(State{Spec: list.Spec, Mirror: s.Mirror, Deadline: c.deadline(s.TTL), Cutoff: cutoff})
	for _, l := range list.Layers {
		c.add(l.Shape, l.Data, c.Now.Stamp)
	}
}

// Replace swaps the filter, sound or not, for list. A mirrored filter stays mirrored.
func Replace(list *layer.List, s Settings) Edit {
	return func(c *Change) error {
		c.startWith(list, Settings{s.TTL, s.Mirror || c.Base.Mirror}, AtCommit)
		if c.Next.Scans, c.Recent = (Scans{}), ForgetRecent; c.Base.Scans.HasSource && c.Base.Exists() && list.Spec.Window == 0 {
			// list lacks the rows that were inserted since it was made.
			c.Next.Scans.Last, c.Next.Scans.Failures, c.Next.Scans.Built.Ended = c.Base.Scans.Last, c.Base.Scans.Failures, c.Now.Stamp
			c.suspect(c.Base.Scans.Suspected, false)
		}
		return nil
	}
}

// Delete leaves a tombstone in place of the filter, sound or not.
func Delete(c *Change) error {
	c.Next, c.Log = State{Deleted: true, Cutoff: AtCommit, Deadline: c.deadline(TombstoneLife)}, DeleteLog
	c.Recent = ForgetRecent
	return nil
}

// Expire gives every key the deadline of ttl from now, or with 0 none.
func Expire(ttl time.Duration) Edit {
	return func(c *Change) error {
		c.Next.Deadline = c.deadline(ttl)
		return c.Base.Check()
	}
}

// Advance meets the need for a layer after top, unless another process has been first.
// If top's period has ended, the new layer is for the period that is lead from now.
func Advance(top Layer, need Need, lead time.Duration) Edit {
	return func(c *Change) error {
		base := &c.Base
		if base.Check() != nil || base.Top().ID != top.ID || base.Top().Shape != top.Shape {
			return ErrUnchanged
		}
		if c.pullBackFutureLayers() {
			return nil
		}
		shape, ok := base.Spec.FirstShape(c.Now.Redis), true
		switch {
		case top.HasEnded(c.Now.Redis):
			shape = base.Spec.FirstShape(c.Now.Redis.Add(lead))
		case top.Born < base.Cutoff:
			shape.Until, shape.Step = top.Until, top.Step
		case need == LargerLayer:
			shape, ok = base.nextShape()
		default:
			ok = false // the caller's reading of the clock was older
		}
		if !ok {
			return ErrUnchanged
		}
		c.add(shape, nil, beforeAll)
		return nil
	}
}

// pullBackFutureLayers gives the present period to layers that are in the future, and reports whether there were any.
func (c *Change) pullBackFutureLayers() (any bool) {
	for i, l := range c.Next.Layers {
		if c.Next.inTheFuture(l, c.Now) {
			c.Next.Layers[i].Until, any = c.Next.Spec.FirstShape(c.Now.Latest).Until, true
		}
	}
	return any
}

// Held is a copy of a layer, and some of its shards in ascending order.
type Held struct {
	Layer
	Data   *layer.Bits
	Shards []int
}

// SaveLog is a checkpoint of the log through at.Head. Each of layers has its new
// Through and, unless the caller has written them, the shards with unsaved digests.
// With trimAll, no entries are kept for readers that are behind.
func SaveLog(at Meta, layers []Held, trimAll bool) Edit {
	return func(c *Change) error {
		base := &c.Base
		switch {
		case !base.Exists():
			return ErrUnchanged
		case base.Health == NoLog && base.Head == at.Head:
			c.restartLog()
			c.AtHead = true
		// An append during a Replace or a restore counts as unsaved, although the new log lacks it.
		case base.Health == NoLog || base.Watermark.Stamp >= at.Head.Stamp && (base.Watermark != at.Head || at.Unsaved() <= 0):
			return ErrUnchanged
		default:
			c.Anchor = at.Head // a checkpointer on a lost tail lacks what has taken its place
			switch savedBytes := at.Written - base.State.Written; {
			case trimAll:
				c.TrimBelow, c.Next.Retained = at.Head.After(), 0
			case base.Mirror && !base.logIsLarge(): // its checkpoints are too frequent to set the retention
				c.Next.Retained += savedBytes
			default:
				c.TrimBelow, c.Next.Retained = base.Watermark.After(), savedBytes
			}
			c.Next.Watermark, c.Next.Written = at.Head, at.Written
		}
		for _, saved := range layers {
			i := base.Index(saved.ID)
			if i < 0 {
				continue
			}
			if key := (merger{saved.Data, saved.ID}); saved.Data != nil && c.merged[key] == 0 {
				c.merged[key] = saved.Through
				c.Writes = append(c.Writes, Write{Layer: base.Layers[i], Data: saved.Data, Shards: saved.Shards, Through: saved.Through})
			}
			c.Next.Layers[i].Through = max(base.Layers[i].Through, saved.Through)
		}
		return nil
	}
}

// StartMirroring makes the filter a mirrored one.
func StartMirroring(c *Change) error {
	if err := c.Base.Check(); err != nil {
		return err
	} else if c.Base.Mirror {
		return ErrUnchanged
	}
	c.Next.Mirror = true
	return nil
}

// tidy clears the mark of an abandoned rebuild and puts the periods in order.
// topEmpty says that known's top layer had no key at known.Head; an abandoned rebuild's then goes too.
func tidy(known Meta, topEmpty bool) Edit {
	return func(c *Change) error {
		base := &c.Base
		if base.Check() != nil {
			return ErrUnchanged
		}
		if last := base.Rebuild; last.Owner != "" && !base.rebuilding() {
			c.Next.Rebuild.Owner = ""
			if topEmpty && base.Written == known.Written && base.Top() == known.Top() && base.Top().Born == last.From && len(base.Layers) > 1 {
				c.Next.Layers, c.AtHead = slices.Delete(c.Next.Layers, len(base.Layers)-1, len(base.Layers)), true
				c.Next.Rebuild = Rebuild{Tries: last.Tries - 1}
			}
		} else if !c.pullBackFutureLayers() && !base.canRetire(c.Now.Earliest) {
			return ErrUnchanged
		}
		return nil
	}
}
