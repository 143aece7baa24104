package bloomsync

import (
	"context"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/once"
)

var errNoWork = fault.New(ErrInvalid, "the function for Once is nil")

// Once runs do unless key is present, and adds key only if do returns nil. ran
// says whether it has called do, and err is do's error or one of its own.
//
// Of all processes, one caller at a time runs do for a key, under a lease of 5 s
// that it renews. The others wait, and then return false or take over: at once
// after an error or a panic, and when the lease ends after a death. do's context
// ends if the lease is lost, or the filter is closed. do must not call Once for the same key.
//
// So if callers repeat it after each error, do succeeds at least once, unless key
// is a false positive. It succeeds twice only if a process dies or is cut off
// from Redis before it has stored the key, or Redis loses the key or the lease.
//
// A key that is present costs no round trip, and a new one four. Once do has
// returned nil, Once waits to store the key even if ctx has ended.
func (s *Shared[K]) Once(ctx context.Context, key K, do func(context.Context) error) (ran bool, err error) {
	if do == nil {
		return false, errNoWork
	}
	if present, err := s.Test(key); present && err == nil {
		return false, nil
	}
	return s.onceAbsent(ctx, key, do)
}

func (s *Shared[K]) onceAbsent(ctx context.Context, key K, do func(context.Context) error) (bool, error) {
	_, key = detach(s.keys, key)
	return s.replica.Once(ctx, one(s.keys, &key), func(ctx context.Context) (bool, error) { return s.TestFresh(ctx, key) }, do)
}

// Once is [Shared.Once]. Remote and Shared handles keep each other out. A key
// that is present costs one round trip, and a new one five.
func (r *Remote[K]) Once(ctx context.Context, key K, do func(context.Context) error) (ran bool, err error) {
	if do == nil {
		return false, errNoWork
	}
	if present, err := r.Test(ctx, key); present {
		return false, err
	}
	_, key = detach(r.keys, key)
	return r.once.Run(ctx, one(r.keys, &key), once.Filter{
		LowerCase: r.filter.LowerCase(),
		Present:   func(ctx context.Context) (bool, error) { return r.Test(ctx, key) },
		Store:     func(ctx context.Context) error { return r.filter.AddWithRetry(ctx, one(r.keys, &key)) },
	}, do)
}
