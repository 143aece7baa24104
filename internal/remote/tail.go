package remote

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/store"
)

// tail caches the digests of the log from meta's watermark through cursor. With
// shards that reach meta's marks, it is the whole filter.
//
// Each call extends a copy of its own, so none waits for another. The copies share their
// segments' keys, and can gain each other's, but a segment never loses one.
type tail struct {
	meta       protocol.Meta
	cursor     protocol.Position
	segments   []segment
	isIdle     bool // no other handle had written since the previous lookup
	mayLackOwn bool // the log may have lost entries of this handle, so the next lookup reads the server's identity
	isRetry    bool // the log has already failed to continue from cursor
}

// segment is a run of entries for one layer. Each checkpoint ends one, so that the next can drop it.
type segment struct {
	layerID  string
	last     protocol.Stamp
	isClosed bool
	keys     layer.Stack
}

const (
	minSegmentKeys = 4096
	// segmentRateShare lets ten segments fit in the 3% of the rate that the layers leave unused.
	segmentRateShare = 0.003
)

func newTail(m protocol.Meta) *tail {
	if m.Unsaved() == 0 {
		return &tail{meta: m, cursor: m.Head}
	}
	return &tail{meta: m, cursor: m.Watermark}
}

// cloneUnsaved returns a copy without the segments that t's shards hold.
func (t *tail) cloneUnsaved() *tail {
	isSaved := func(s segment) bool { return s.last <= t.meta.Watermark.Stamp }
	return &tail{meta: t.meta, cursor: t.cursor, segments: slices.DeleteFunc(slices.Clone(t.segments), isSaved), isIdle: t.isIdle}
}

// getFollow returns Request.Follow. On an idle filter, reading the log only when the head has moved saves a fifth of a lookup.
func (t *tail) getFollow() *protocol.Position {
	if t.isIdle {
		return nil
	}
	return &t.cursor
}

// addEntries moves the cursor over entries, which lead to m's head.
func (t *tail) addEntries(entries []protocol.Entry, m *protocol.Meta) error {
	var digests []probe.Digest
	watermark := t.meta.Watermark
	for _, e := range entries {
		last := len(t.segments) - 1
		if e.State != nil && e.State.Watermark != watermark && last >= 0 {
			watermark, t.segments[last].isClosed = e.State.Watermark, true
		}
		if m.Index(e.Layer) < 0 { // a commit, or an entry for a layer that was removed
			continue
		}
		if last < 0 || t.segments[last].isClosed || t.segments[last].layerID != e.Layer {
			s, err := newSegment(e.Layer, m)
			if err != nil {
				return err
			}
			t.segments = append(t.segments, s)
			last++
		}
		digests = m.Spec.Unpack(digests[:0], e.Digests)
		t.segments[last].keys.Add(digests)
		t.segments[last].last = e.At.Stamp
	}
	t.meta, t.cursor = *m, m.Head
	return nil
}

func newSegment(layerID string, m *protocol.Meta) (segment, error) {
	request := layer.Request{Capacity: minSegmentKeys, Rate: max(layer.MinRate, segmentRateShare*m.Spec.Rate)}
	spec, err := request.ForRate()
	if err != nil {
		return segment{}, err
	}
	first, err := layer.New(spec.FirstShape(time.Time{}))
	if err != nil {
		return segment{}, err
	}
	s := segment{layerID: layerID}
	err = s.keys.Start(layer.NewList(spec, []layer.Layer{first}))
	return s, err
}

// markFound sets found[i] for each digest that was logged for the layer.
func (t *tail) markFound(layerID string, digests []probe.Digest, found []bool) {
	for _, s := range t.segments {
		if s.layerID != layerID {
			continue
		}
		list := s.keys.List()
		for i, d := range digests {
			found[i] = found[i] || list.Test(d)
		}
	}
}

// followLog makes the lookups, and then returns known extended to the log's head. After
// [protocol.ErrSuperseded] the Filter has another tail, and the caller must start over.
func (r *Filter) followLog(ctx context.Context, known *tail, lookups []*store.Lookup) (*tail, *view, error) {
	lastOwn := r.journal.getLast()
	request := protocol.Request{Known: known.meta, Follow: known.getFollow(), Identify: known.mayLackOwn && lastOwn != protocol.Position{}}
	reply, v, err := r.exchange(ctx, request, lookups...)
	if err != nil {
		return nil, nil, err
	}
	entries, isComplete := cutAtHead(known.cursor, reply)
	if !isComplete && known.cursor == known.meta.Head && known.cursor.Stamp < v.Watermark.Stamp {
		err = protocol.ErrSuperseded // cheaper than reading entries that the shards hold
	} else if !isComplete {
		entries, err = r.readToHead(ctx, known.cursor, reply)
	}
	if errors.Is(err, protocol.ErrSuperseded) {
		return nil, nil, r.restartTail(known, &v.Meta)
	} else if err != nil {
		return nil, nil, err
	}
	next := known.cloneUnsaved()
	if lastOwn.Stamp > known.cursor.Stamp && !request.Identify && !slices.ContainsFunc(entries, func(e protocol.Entry) bool { return e.At == lastOwn }) {
		next.mayLackOwn = true
		r.tail.Store(next)
		return nil, nil, protocol.ErrSuperseded
	}
	if err := next.addEntries(entries, &v.Meta); err != nil {
		return nil, nil, err
	}
	next.isIdle = len(entries) == 0
	r.tail.Store(next)
	return next, v, nil
}

// extendTail saves the next lookup from reading an entry of this handle, which is m's head.
func (r *Filter) extendTail(e protocol.Entry, m *protocol.Meta) {
	if known := r.tail.Load(); known.isIdle && !known.mayLackOwn && known.cursor == e.Prev {
		next := known.cloneUnsaved()
		if next.addEntries([]protocol.Entry{e}, m) == nil {
			r.tail.CompareAndSwap(known, next)
		}
	}
}

// restartTail follows a failure to read the log from known's cursor to m's head.
func (r *Filter) restartTail(known *tail, m *protocol.Meta) error {
	next := newTail(*m)
	next.mayLackOwn = true
	next.isRetry = next.cursor == known.cursor && m.Head.Stamp >= known.meta.Head.Stamp
	r.tail.Store(next)
	if known.isRetry && next.isRetry { // a trim would have raised the watermark
		return m.Fail(fault.ErrCorrupt, "its log is missing or has lost entries")
	}
	return protocol.ErrSuperseded
}

// cutAtHead returns reply's entries, which follow cursor, up to its head. It reports whether they reach it.
func cutAtHead(cursor protocol.Position, reply protocol.Reply) (entries []protocol.Entry, isComplete bool) {
	if cursor == reply.Meta.Head {
		return nil, true
	}
	if len(reply.Entries) > 0 && reply.Entries[0].Prev != cursor { // the appended entry, after some that were not read
		return nil, false
	}
	if i := slices.IndexFunc(reply.Entries, func(e protocol.Entry) bool { return e.At == reply.Meta.Head }); i >= 0 {
		return reply.Entries[:i+1], true
	}
	return reply.Entries, false
}

// readToHead returns the entries after cursor through reply's head. With an error it returns those that reply has.
func (r *Filter) readToHead(ctx context.Context, cursor protocol.Position, reply protocol.Reply) ([]protocol.Entry, error) {
	entries, isComplete := cutAtHead(cursor, reply)
	if isComplete {
		return entries, nil
	}
	if len(entries) > 0 {
		cursor = entries[len(entries)-1].At
	}
	rest, err := r.store.ReadLog(ctx, cursor, &reply.Meta)
	return append(entries, rest...), err
}
