package protocol

import (
	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/layer"
)

// SavePlan is a merge of List into the filter as it was at Base.
type SavePlan struct {
	Settings
	List *layer.List
	Base Meta
	layer.MergePlan
}

// CheckSave returns an error unless the plan's list can be merged into m.
func (p SavePlan) CheckSave(m *Meta) error {
	if err := m.Check(); err != nil {
		return err
	}
	if err := m.Spec.CheckMerge(p.List.Spec); err != nil {
		return err
	}
	if err := m.Grants(Wish{Integers: m.Spec.Hash.Integers, Mirror: p.Mirror}); err != nil {
		return err
	}
	if m.rebuilding() {
		return m.Fail(fault.ErrBusy, "the saved keys could be dropped with the old layers; save when it has ended")
	}
	return nil
}

// Reserve is the Edit that lowers the top layer's capacity by the keys that the
// plan ORs into it. Otherwise writers could use that room during the upload.
func (p SavePlan) Reserve(c *Change) error {
	top := len(p.Base.Layers) - 1
	i := c.Base.Index(p.Base.Top().ID)
	if i < 0 || p.Base.Spec.Fixed || c.Base.Check() != nil {
		return ErrUnchanged
	}
	l := &c.Next.Layers[i]
	if l.CanAccept(l.Limit(), p.AddedKeys[top]) {
		return ErrUnchanged // even a full layer keeps its rate with so few more keys
	}
	l.Capacity = min(l.Capacity, uint64(max(1, float64(p.Shapes[top].Capacity)-p.AddedKeys[top])))
	return nil
}

// Commit is the Edit that carries out the plan, or creates the filter if the name is free.
// It returns ErrSuperseded if the plan does not apply to the present state.
func (p SavePlan) Commit(c *Change) error {
	base := &c.Base
	if base.Vacant() {
		c.Next.Scans = Scans{}
		c.startWith(p.List, p.Settings, beforeAll)
		return nil
	}
	if err := p.CheckSave(base); err != nil {
		return err
	}
	if p.Base.Vacant() || base.Cutoff != p.Base.Cutoff {
		return ErrSuperseded
	}
	c.Next.Rebuild.Owner = "" // if its owner is only paused, it must not finish
	if p.TTL != 0 {
		c.Next.Deadline = c.deadline(p.TTL)
	}
	for j, planned := range p.Base.Layers {
		if i := base.Index(planned.ID); i >= 0 && (p.Shapes[j].Capacity != planned.Capacity || p.AddedKeys[j] > 0) {
			c.Next.Layers[i].Capacity = p.Shapes[j].Capacity
		}
	}
	for j, l := range p.List.Layers {
		target := p.Targets[j]
		if target >= len(p.Base.Layers) {
			c.add(p.Shapes[target], l.Data, c.Now.Stamp)
			continue
		}
		i := base.Index(p.Base.Layers[target].ID)
		if i < 0 || base.Layers[i].Until != l.Until {
			return ErrSuperseded
		}
		c.merge(&c.Next.Layers[i], l.Data, AllShards(l.Geometry), c.Now.Stamp)
	}
	return nil
}
