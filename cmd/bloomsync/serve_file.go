package main

import (
	"context"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/cmd/bloomsync/internal/sidecar"
)

// servedFile is the sidecar.Filter of a file. It follows the file when another
// process replaces it, and the adds that wait for one write share the next.
type servedFile[K bloomsync.Key] struct {
	path    string
	kind    kind[K]
	changed func(bloomsync.Stats)

	loaded  atomic.Pointer[loadedFile[K]]
	loading sync.Mutex // held while loaded is being brought level with the file, either way

	writing chan struct{} // a mutex whose waiters can be cancelled
	mu      sync.Mutex
	waiting []*fileAdd
}

type loadedFile[K bloomsync.Key] struct {
	*bloomsync.Filter[K]
	stats bloomsync.Stats
	info  os.FileInfo // nil if the file lacks some of the filter's keys
}

type fileAdd struct {
	items [][]byte
	added []bool
	done  bool
	err   error
}

func (l *loadedFile[K]) is(info os.FileInfo) bool {
	return l != nil && l.info != nil && os.SameFile(l.info, info) && l.info.ModTime().Equal(info.ModTime()) && l.info.Size() == info.Size()
}

func (f *servedFile[K]) keep(filter *bloomsync.Filter[K], info os.FileInfo) *loadedFile[K] {
	l := &loadedFile[K]{filter, filter.Stats(), info}
	f.loaded.Store(l)
	f.changed(l.stats)
	return l
}

// current returns the filter as the file has it now.
func (f *servedFile[K]) current(ctx context.Context, mayWait bool) (*loadedFile[K], error) {
	info, err := os.Stat(f.path)
	if l := f.loaded.Load(); err == nil && l.is(info) {
		return l, nil
	} else if !mayWait {
		return nil, sidecar.ErrMustWait
	}
	f.loading.Lock()
	defer f.loading.Unlock()
	if info, err = os.Stat(f.path); err != nil {
		return nil, missingFilter(err)
	} else if l := f.loaded.Load(); l.is(info) {
		return l, nil
	}
	filter, err := readFile[K](ctx, f.path)
	if err != nil {
		return nil, missingFilter(err)
	}
	return f.keep(filter, info), nil
}

func (f *servedFile[K]) Test(ctx context.Context, items [][]byte, found []bool, mayWait bool) error {
	l, err := f.current(ctx, mayWait)
	if err != nil {
		return err
	}
	keys, err := f.kind.ofItems(items, l.stats.LowerCase)
	l.TestBatch(keys, found)
	return err
}

func (f *servedFile[K]) Add(ctx context.Context, items [][]byte, added []bool) error {
	own, deadline := &fileAdd{items: items, added: added}, time.Now().Add(lockTimeout)
	f.mu.Lock()
	f.waiting = append(f.waiting, own)
	f.mu.Unlock()

	select {
	case f.writing <- struct{}{}:
	case <-ctx.Done():
		if f.withdraw(own) {
			return context.Cause(ctx)
		}
		f.writing <- struct{}{} // a write is using its items
	}
	defer func() { <-f.writing }()
	if own.done {
		return own.err
	}
	err := withLockUntil(ctx, deadline, f.path, func() error {
		f.mu.Lock()
		adds := f.waiting
		f.waiting = nil
		f.mu.Unlock()
		err := f.write(context.WithoutCancel(ctx), adds) // other clients share it
		for _, a := range adds {
			a.done = true
			if err != nil {
				clear(a.added)
				a.err = missingFilter(err)
			}
		}
		return nil
	})
	if err != nil {
		f.withdraw(own)
		return missingFilter(err)
	}
	return own.err
}

// withdraw returns false if a write has already taken add.
func (f *servedFile[K]) withdraw(add *fileAdd) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	index := slices.Index(f.waiting, add)
	if index >= 0 {
		f.waiting = slices.Delete(f.waiting, index, index+1)
	}
	return index >= 0
}

// write needs the file's lock.
func (f *servedFile[K]) write(ctx context.Context, adds []*fileAdd) error {
	l, err := f.current(ctx, true)
	if err != nil {
		return err
	}
	f.loading.Lock()
	defer f.loading.Unlock()
	mustWrite := l.stats.Window > 0 // there a key that is present starts its time again
	for _, a := range adds {
		var keys []K
		if keys, a.err = f.kind.ofItems(a.items, l.stats.LowerCase); a.err == nil {
			l.AddIfNewBatch(keys, a.added)
			mustWrite = mustWrite || slices.Contains(a.added, true)
		}
	}
	if !mustWrite {
		return nil
	}
	var info os.FileInfo
	if err = writeFile(ctx, f.path, l.Filter); err == nil {
		info, _ = os.Stat(f.path) // without it the file is read again
	}
	f.keep(l.Filter, info)
	return err
}

func (f *servedFile[K]) Stats() bloomsync.Stats          { return f.loaded.Load().stats }
func (*servedFile[K]) Status() (bloomsync.Status, bool)  { return bloomsync.Status{}, false }
func (*servedFile[K]) HasUnstoredKeys() bool             { return false }
func (*servedFile[K]) CheckStored(context.Context) error { return nil }
func (*servedFile[K]) Close(context.Context) error       { return nil }
