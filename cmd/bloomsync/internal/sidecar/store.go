// Package sidecar answers RedisBloom's commands, over RESP, from bloomsync filters.
package sidecar

import (
	"context"
	"errors"
	"time"

	"github.com/bloomsync/bloomsync"
)

var (
	// ErrExists is a Create of a name that is taken.
	ErrExists = errors.New("item exists")
	// ErrItem is an item that cannot be a key of its filter. Nothing has been added.
	ErrItem = errors.New("bad item")
	// ErrMustWait is a Test without mayWait that needs the store.
	ErrMustWait = errors.New("lookup requires the store")
)

// Spec describes a filter to create.
type Spec struct {
	Capacity uint64
	Rate     float64
	Fixed    bool
}

// Options are the library's for s.
func (s Spec) Options() []bloomsync.FilterOption {
	if s.Fixed {
		return []bloomsync.FilterOption{bloomsync.Fixed()}
	}
	return nil
}

// Store is where filters are kept. A missing one is [bloomsync.ErrNotFound].
type Store interface {
	// Backend identifies the server or file that has name. Filters on one backend share its outages.
	Backend(name string) string
	// Look returns a filter's size and time to live, which is 0 for good, without loading it.
	Look(ctx context.Context, name string) (bytes uint64, ttl time.Duration, err error)
	// Open loads a filter, which calls changed whenever its size may have changed.
	Open(ctx context.Context, name string, changed func(bloomsync.Stats)) (Filter, error)
	Create(ctx context.Context, name string, spec Spec) error
	Delete(ctx context.Context, name string) error
	// Expire with a ttl of 0 keeps the filter for good.
	Expire(ctx context.Context, name string, ttl time.Duration) error
}

// Filter is an open filter. It is safe for concurrent use, and keeps no reference to items.
type Filter interface {
	// Test returns an error in place of a "no" that cannot be trusted.
	Test(ctx context.Context, items [][]byte, found []bool, mayWait bool) error
	// Add returns once the items are stored. A true in added holds even with an error.
	Add(ctx context.Context, items [][]byte, added []bool) error
	Stats() bloomsync.Stats
	// Status is false for a filter that is no replica of one in Redis.
	Status() (bloomsync.Status, bool)
	// HasUnstoredKeys reports, without waiting, whether this copy may have keys that the store has lost.
	HasUnstoredKeys() bool
	// CheckStored returns nil once the store has every key of this copy, or if the filter has been deleted.
	CheckStored(ctx context.Context) error
	Close(ctx context.Context) error
}
