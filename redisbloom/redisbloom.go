// Package redisbloom keeps a local copy of an existing RedisBloom filter, which
// gives BF.EXISTS's answers without a round trip. Writes go through to
// Redis, so the filter's other clients keep working. Errors match those of
// package bloomsync, and the two here.
package redisbloom

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/semaphore"

	"github.com/bloomsync/bloomsync/internal/deadline"
	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/probe"
)

var (
	// ErrNoModule is a server without RedisBloom: it has no BF commands, or
	// others of its own, as valkey-bloom and Dragonfly have. It matches ErrRefused.
	ErrNoModule = fault.Also(errors.New("bloomsync: the server does not run the RedisBloom module"), fault.ErrRefused)
	// ErrFull is a NONSCALING filter that has reached its capacity. It matches ErrTooLarge.
	ErrFull = fault.Also(errors.New("bloomsync: the non-scaling filter is full"), fault.ErrTooLarge)
)

// Key is the types that a Filter holds. RedisBloom knows only bytes; an integer
// that other clients add is its decimal text.
type Key interface {
	~string | ~[]byte | ~[16]byte | ~[20]byte | ~[32]byte
}

// Option is an option of [Open].
type Option struct{ apply func(*settings) }

type settings struct{ maxStaleness, period time.Duration }

// MaxStaleness is how long the copy goes on saying "no" after the start of its
// last successful refresh. The default is 10 s; 0 is no bound.
func MaxStaleness(d time.Duration) Option { return Option{func(s *settings) { s.maxStaleness = d }} }

// RefreshEvery is the pause between refreshes. The default is a third of the
// staleness bound, or 3 s if there is none.
func RefreshEvery(d time.Duration) Option { return Option{func(s *settings) { s.period = d }} }

const (
	keysPerCommand = 1000
	// A refresh that finds the header unchanged skips the bits of a large filter.
	// Another filter with the same header could have been renamed into place,
	// so it does that for no longer than rereadAfter.
	alwaysReadBytes = 1 << 20
	rereadAfter     = time.Minute
	// exclusive is the weight in Filter.access of a refresh; a write has 1.
	exclusive = 1 << 30
)

// Filter is a local copy of a RedisBloom filter. It is safe for concurrent use,
// and must be closed.
type Filter[K Key] struct {
	view atomic.Pointer[view]
	settings
	client  pipe.Client
	key     string
	keys    probe.KeyType
	stop    func()
	staleAt deadline.Deadline

	// A write must not fall between a refresh's dump and its swap.
	access *semaphore.Weighted
	readAt time.Time    // when the bits were last read
	room   atomic.Int64 // keys that the last link can take before the server adds another

	mu          sync.Mutex
	chain       *chain
	confirmedAt time.Time
	lastErr     error
	closed      bool
}

type view struct {
	*chain
	doubt    error
	staleErr error // what a "no" becomes after staleAt
}

// Open copies the filter at key and starts to refresh it. The caller owns rdb.
func Open[K Key](ctx context.Context, rdb redis.UniversalClient, key string, opts ...Option) (*Filter[K], error) {
	f := &Filter[K]{maxStaleness: 10 * time.Second, key: key, keys: probe.TypeFor[K](), access: semaphore.NewWeighted(exclusive)}
	for _, o := range opts {
		o.apply(&f.settings)
	}
	f.period = cmp.Or(f.period, f.maxStaleness/3, 3*time.Second)
	if f.maxStaleness < 0 || f.period < 0 || f.maxStaleness > 0 && f.period >= f.maxStaleness {
		return nil, fault.New(fault.ErrInvalid, "the refresh period %v must be positive and below the staleness bound %v", f.period, f.maxStaleness)
	}
	var err error
	if f.client, err = pipe.Check(rdb); err != nil {
		return nil, err
	}
	if err := f.Sync(ctx); err != nil {
		return nil, err
	}
	f.stop = pipe.Every(context.Background(), f.period, func(ctx context.Context) {
		_ = f.refresh(ctx, false) // Test reports a failure once it matters
	})
	return f, nil
}

// Sync reads the filter now. With nil, the copy has every key added before the call.
func (f *Filter[K]) Sync(ctx context.Context) error { return f.refresh(ctx, true) }

func (f *Filter[K]) refresh(ctx context.Context, always bool) error {
	if err := f.access.Acquire(ctx, exclusive); err != nil {
		return err
	}
	defer f.access.Release(exclusive)
	old, began, scan := f.view.Load(), time.Now(), scannerOf(ctx, f.client, f.key)
	if old != nil && errors.Is(old.doubt, fault.ErrClosed) {
		return fault.ErrClosed
	}
	c, err := scan.header()
	switch {
	case err != nil:
	case !always && old.doubt == nil && !f.staleAt.HasPassed() && c.header == old.header && c.follows(old.chain) && c.bytes() > alwaysReadBytes && time.Since(f.readAt) < rereadAfter:
		c = old.chain
	default:
		if c, err = scan.dump(c); err == nil {
			last := c.links[len(c.links)-1]
			f.readAt = began
			f.room.Store(int64(last.Capacity - last.Items))
		}
	}
	f.change(func() {
		if f.lastErr = err; err == nil {
			f.chain, f.confirmedAt = c, began
		}
	})
	return err
}

// change runs edit and publishes the result.
func (f *Filter[K]) change(edit func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	edit()
	v := &view{chain: f.chain, staleErr: fault.Stale(f.lastErr)}
	switch {
	case f.closed:
		v.chain, v.doubt = new(chain), fault.ErrClosed
	case f.chain == nil || fault.IsAny(f.lastErr, fault.ErrNotFound, fault.ErrMismatch, fault.ErrVersion, fault.ErrCorrupt):
		v.doubt = v.staleErr
	}
	f.view.Store(v)
	if f.maxStaleness > 0 {
		f.staleAt.Extend(f.confirmedAt.Add(f.maxStaleness))
	}
}

func (f *Filter[K]) bytesOf(key *K) []byte {
	text := f.keys.Bytes(unsafe.Pointer(key))
	return unsafe.Slice(unsafe.StringData(text), len(text))
}

// Test gives BF.EXISTS's answer as of the last refresh, and true for keys added
// through f since. In place of a "no" that it cannot vouch for it returns true
// and an error that matches ErrStale, or after Close ErrClosed.
func (f *Filter[K]) Test(key K) (bool, error) { return f.testKey(key, f.staleAt.HasPassed()) }

// testKey takes isStale from before it loads the view, so that a refresh in between cannot vouch for an older one.
func (f *Filter[K]) testKey(key K, isStale bool) (bool, error) {
	v := f.view.Load()
	switch {
	case v.test(digestOf(f.bytesOf(&key))):
		return true, nil
	case v.doubt == nil && isStale:
		return true, v.staleErr
	}
	return v.doubt != nil, v.doubt
}

// TestBatch sets found[i] to Test(keys[i]). With an error every answer is true.
// It panics if found is shorter than keys.
func (f *Filter[K]) TestBatch(keys []K, found []bool) (err error) {
	found = probe.SliceResults(len(keys), found)
	isStale := f.staleAt.HasPassed()
	for i := 0; i < len(keys) && err == nil; i++ {
		found[i], err = f.testKey(keys[i], isStale)
	}
	return fault.FailOpen(found, err)
}

// Add adds key in Redis and then locally.
func (f *Filter[K]) Add(ctx context.Context, key K) error { return f.AddBatch(ctx, []K{key}) }

// AddBatch is Add for many keys. After an error, such as [ErrFull], some of them may be added.
func (f *Filter[K]) AddBatch(ctx context.Context, keys []K) (err error) {
	outgrown := false
	for i := 0; i < len(keys) && err == nil; i += keysPerCommand {
		var fitted bool
		fitted, err = f.send(ctx, keys[i:min(len(keys), i+keysPerCommand)])
		outgrown = outgrown || !fitted
	}
	if outgrown {
		// The server has put them in a link that the copy lacks.
		return cmp.Or(err, f.Sync(ctx))
	}
	return err
}

// AddAll is AddBatch for the keys of an iterator, which may reuse its buffer.
func (f *Filter[K]) AddAll(ctx context.Context, keys iter.Seq[K]) error {
	return probe.InBatches(keys, keysPerCommand, func(batch []K) error { return f.AddBatch(ctx, batch) })
}

// send reports whether the keys that Redis took are in the copy too.
func (f *Filter[K]) send(ctx context.Context, keys []K) (fitted bool, err error) {
	if err := f.access.Acquire(ctx, 1); err != nil {
		return true, err
	}
	defer f.access.Release(1)
	v := f.view.Load()
	if errors.Is(v.doubt, fault.ErrClosed) {
		return true, v.doubt
	}
	// This is BF.MADD, but for a lost key, in whose place that would create an empty filter.
	args := []any{"bf.insert", f.key, "nocreate", "items"}
	for _, key := range keys {
		args = append(args, string(f.bytesOf(&key))) // a copy: the command can outlive the call
	}
	// BFInsert would lose the answers that come before an error in the reply.
	replies, err := f.client.Do(ctx, args...).Slice()
	if failed := slices.IndexFunc(replies, func(reply any) bool { _, isErr := reply.(error); return isErr }); failed >= 0 {
		replies, err = replies[:failed], replies[failed].(error)
	}
	last := &v.links[len(v.links)-1]
	for _, key := range keys[:min(len(keys), len(replies))] {
		if d := digestOf(f.bytesOf(&key)); !v.test(d) {
			if f.room.Add(-1) < 0 && v.Options&optionNonScaling == 0 {
				return false, explain(err, f.key)
			}
			last.add(d)
		}
	}
	return true, explain(err, f.key)
}

// Close stops the refreshes. Nothing is waiting to be sent, so it cannot fail.
func (f *Filter[K]) Close() {
	f.stop()
	f.change(func() { f.closed = true })
}
