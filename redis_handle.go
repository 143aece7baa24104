package bloomsync

import "context"

// Handle is a filter in Redis, whether [Shared] or [Remote]. Depend on it to
// choose between the two at start-up, or to fake them in tests.
type Handle[K Key] interface {
	Add(ctx context.Context, key K) error
	AddIfNew(ctx context.Context, key K) (bool, error)
	TestFresh(ctx context.Context, key K) (bool, error)
	Once(ctx context.Context, key K, do func(context.Context) error) (ran bool, err error)
	Flush(ctx context.Context) error
	Close(ctx context.Context) error
}

var (
	_ Handle[string] = (*Shared[string])(nil)
	_ Handle[string] = (*Remote[string])(nil)
)
