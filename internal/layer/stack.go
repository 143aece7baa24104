package layer

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"
	"weak"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// Stack is a List that grows and expires its layers automatically. Its copies are the same
// stack. Until Start it has no List, every key tests true, and adding panics.
type Stack struct {
	Current *probe.Current // nil until Start
	*state
}

type state struct {
	latest probe.Current // the present List's View
	mu     sync.Mutex    // held to change the list
	timer  *time.Timer
	claims atomic.Pointer[claimLocks] // nil until the first AddIfNew
}

func stackOf(s *state) Stack { return Stack{&s.latest, s} }

// Start takes ownership of l, without the layers that have expired. If none is left it
// allocates the first. Earlier copies of s do not change, nor does s on an error.
func (s *Stack) Start(l *List) error {
	started := stackOf(new(state))
	started.mu.Lock()
	defer started.mu.Unlock()
	if err := started.publish(l.Spec, slices.Clone(l.Layers)); err != nil {
		return err
	}
	*s = started
	return nil
}

// ErrNotStarted is the error, or the panic, of a Stack used before Start.
var ErrNotStarted = fault.New(fault.ErrInvalid, "the Filter is nil or zero; make one with New or Read, or unmarshal into it")

func (s Stack) panicIfNotStarted() {
	if s.state == nil {
		panic(ErrNotStarted)
	}
}

// List returns the present layers, or nil before Start.
func (s Stack) List() *List {
	if s.state == nil {
		return nil
	}
	return s.list()
}

func (s Stack) list() *List { return (*List)(unsafe.Pointer(s.latest.Load())) }

// TestKeys tests any number of keys.
func (s Stack) TestKeys(keys probe.Keys, found []bool) {
	if s.state == nil {
		_ = fault.FailOpen(found[:keys.Len], ErrNotStarted)
		return
	}
	s.list().TestKeys(keys, found)
}

// Snapshot returns the present layers for copying, or nil before Start. However
// late the rotation is, their periods cover every key added before the call.
func (s Stack) Snapshot() *List {
	if l := s.List(); l == nil || l.Spec.Window == 0 {
		return l
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.snapshotLocked()
}

func (s Stack) snapshotLocked() *List {
	l := s.list()
	layers := slices.Clone(l.Layers)
	l.Spec.extendLatePeriod(layers, l.Top().Until, time.Now())
	return NewList(l.Spec, layers)
}

// publish makes layers current, after bringing them up to the present time.
func (s Stack) publish(spec Spec, layers []Layer) error {
	var writtenUntil int64 // the period that takes Adds until the store below
	if l := s.list(); l != nil {
		writtenUntil = l.Top().Until
	}
	now := time.Now()
	spec.extendLatePeriod(layers, writtenUntil, now)
	layers = slices.DeleteFunc(layers, func(l Layer) bool { return spec.HasExpired(l.Shape, now) })
	if !slices.ContainsFunc(layers, func(l Layer) bool { return !l.HasEnded(now) }) {
		first, err := allocateLayer(spec.FirstShape(now))
		if err != nil {
			return err
		}
		layers = append(layers, first)
	}
	s.store(NewList(spec, layers))
	if spec.Window == 0 {
		return nil
	}
	// The allocation, or a pause of the process, may have made this rotation late.
	if layers = slices.Clone(layers); spec.extendLatePeriod(layers, writtenUntil, time.Now()) {
		return s.publish(spec, layers)
	}
	s.rotateAfter(time.Until(time.UnixMilli(spec.periodEnd(now))))
	return nil
}

// allocateLayer is replaced in tests, to make a rotation slow.
var allocateLayer = New

func (s Stack) store(l *List) {
	l.top.table.SetLimit(l.limitBits)
	s.latest.Store(&l.View)
}

func (s Stack) rotateAfter(delay time.Duration) {
	if s.timer != nil {
		s.timer.Reset(delay)
		return
	}
	// The timer must not keep an abandoned filter alive.
	owner := weak.Make(s.state)
	s.timer = time.AfterFunc(delay, func() {
		if state := owner.Value(); state != nil {
			stackOf(state).rotate()
		}
	})
}

func (s Stack) rotate() {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.list()
	if l.Spec.Window != 0 && s.publish(l.Spec, slices.Clone(l.Layers)) != nil {
		s.rotateAfter(time.Second) // out of memory; the old layers serve meanwhile
	}
}

// ListForWrite returns the present layers. It panics before Start.
func (s Stack) ListForWrite() *List {
	s.panicIfNotStarted()
	return s.list()
}

// IsWriteComplete reports whether a single write to l that returned count needs no [Stack.FinishAdd].
func (s Stack) IsWriteComplete(l *List, count int64) bool {
	return l.hasCapacity(count) && s.list() == l
}

// FinishAdd follows a write of d to l's top layer that returned count. It grows the filter, or writes d again, as needed.
func (s Stack) FinishAdd(l *List, d probe.Digest, count int64) {
	for count != 0 || s.list() != l {
		if count == probe.Refused {
			_, count = l.addReserved(d)
		}
		if s.finishWrite(l, count) {
			return
		}
		l = s.list()
		_, count = l.Tables[0].TryAdd(d)
	}
}

// AddKeys adds any number of keys.
func (s Stack) AddKeys(keys probe.Keys) {
	s.panicIfNotStarted()
	var buf [probe.Chunk]probe.Digest
	for i := 0; i < keys.Len; i += len(buf) {
		s.addPrefetched(s.list().HashForWrite(keys.From(i), &buf))
	}
}

// Add adds any number of digests, and grows as it goes.
func (s Stack) Add(digests []probe.Digest) {
	s.panicIfNotStarted()
	for i := 0; i < len(digests); i += probe.Chunk { // slices.Chunk would move them to the heap
		chunk := digests[i:min(len(digests), i+probe.Chunk)]
		s.list().top.table.PrefetchForWrite(chunk)
		s.addPrefetched(chunk)
	}
}

func (s Stack) addPrefetched(digests []probe.Digest) {
	var changed [probe.Chunk]bool
	for len(digests) > 0 {
		l := s.list()
		count := probe.Refused
		n, bits := l.reserveCapacity(len(digests))
		if n > 0 {
			count = l.Tables[0].AddBatch(digests[:n], &changed)
			l.releaseCapacity(bits)
		}
		if s.finishWrite(l, count) {
			digests = digests[n:]
		}
	}
}

func (l *List) withNextLayer() *List {
	if shape, ok := l.Spec.NextShape(l.Shapes()); ok {
		if next, err := New(shape); err == nil {
			return NewList(l.Spec, append(slices.Clone(l.Layers), next))
		}
	}
	full := NewList(l.Spec, slices.Clone(l.Layers))
	full.limitBits = cannotGrow
	return full
}

// Reset removes all keys and all grown layers.
func (s Stack) Reset() {
	if s.state == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.list()
	if s.publish(l.Spec, nil) != nil {
		// There is no memory for a second copy, so reuse the first.
		for _, layer := range l.Layers {
			layer.Data.Edit(layer.Data.words.Clear)
		}
	}
}
