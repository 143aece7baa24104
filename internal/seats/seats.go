// Package seats gives each of the goroutines that write at once a lock and a
// buffer of its own, so that they share no cache line.
package seats

import (
	"iter"
	"sync"
	"sync/atomic"
	"unsafe"
)

// Count is enough for any number of cores: what is behind the seats, Redis or
// one filter's gate, takes no more than so many can give it.
const Count = 4

// Row is some seats. The zero Row is ready, and takes little memory until it is used.
type Row[T any] struct {
	seats [Count]atomic.Pointer[Seat[T]]
	// last is the seat that a goroutine has had, found by the address of its stack.
	// Goroutines that have never met all have the first.
	last [32]atomic.Uint32
}

// Seat is a T and its lock.
type Seat[T any] struct {
	_ [64]byte
	sync.Mutex
	Value T
	_     [64]byte
}

// Take locks a seat. It waits only if all are taken.
func (r *Row[T]) Take() *Seat[T] {
	var onStack byte
	last := &r.last[uint32(uintptr(unsafe.Pointer(&onStack))>>11)*0x9e3779b9>>27]
	if s := r.seats[last.Load()%Count].Load(); s != nil && s.TryLock() {
		return s
	}
	for i := range uint32(Count) {
		if r.seats[i].Load() == nil {
			r.seats[i].CompareAndSwap(nil, new(Seat[T]))
		}
		if s := r.seats[i].Load(); s.TryLock() {
			last.Store(i)
			return s
		}
	}
	s := r.seats[last.Load()%Count].Load()
	s.Lock()
	return s
}

// Each yields the value of each seat that has been taken, under its lock.
func (r *Row[T]) Each() iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for i := range r.seats {
			if s := r.seats[i].Load(); s != nil {
				s.Lock()
				more := yield(&s.Value)
				if s.Unlock(); !more {
					return
				}
			}
		}
	}
}
