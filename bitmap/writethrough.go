package bitmap

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/semaphore"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/pipe"
)

// WriteThrough is a local copy of a key that writes through to it, a bit at a time. Other
// processes' writes arrive only by Refresh. It is safe for concurrent use, and
// has nothing to close.
type WriteThrough struct {
	client pipe.Client
	key    string
	size   uint64
	local  atomic.Pointer[Bitmap]

	// These are semaphores so that a wait for one ends with its context.
	access  *semaphore.Weighted     // a write must not fall between a Refresh's read and its swap
	writing [64]*semaphore.Weighted // writes to one ID reach Redis and the copy in the same order
}

var setBitScript = pipe.Script(pipe.BitFunctions, `return set_bit(KEYS[1], ARGV[1], ARGV[2])`)

// exclusive is the weight in WriteThrough.access of a Refresh; a write has 1.
const exclusive = 1 << 30

// Open loads key into a bitmap of the given size. A missing key is an empty one.
func Open(ctx context.Context, rdb redis.UniversalClient, key string, size uint64) (*WriteThrough, error) {
	if size == 0 {
		return nil, fault.New(fault.ErrInvalid, "the size must be at least 1")
	}
	client, err := pipe.Check(rdb)
	if err != nil {
		return nil, err
	}
	m := &WriteThrough{client: client, key: key, size: size, access: semaphore.NewWeighted(exclusive)}
	for i := range m.writing {
		m.writing[i] = semaphore.NewWeighted(1)
	}
	if err := m.Refresh(ctx); err != nil {
		return nil, err
	}
	return m, nil
}

// Refresh reads the key again. Writes wait meanwhile; Get does not.
func (m *WriteThrough) Refresh(ctx context.Context) error {
	if err := m.access.Acquire(ctx, exclusive); err != nil {
		return err
	}
	defer m.access.Release(exclusive)
	b, err := Load(ctx, m.client.Universal(), m.key, m.size)
	if errors.Is(err, fault.ErrNotFound) {
		b, err = New(m.size)
	}
	if err == nil {
		m.local.Store(b)
	}
	return err
}

// Get reports whether id is set in the local copy.
func (m *WriteThrough) Get(id uint64) bool { return m.local.Load().Get(id) }

// Bitmap returns the local copy, for counts, iteration and algebra. Do not
// change it. A Refresh replaces it.
func (m *WriteThrough) Bitmap() *Bitmap { return m.local.Load() }

// Set sets id in Redis and then in the local copy.
func (m *WriteThrough) Set(ctx context.Context, id uint64) error {
	return m.write(ctx, id, 1, (*Bitmap).Set)
}

// Clear clears id in Redis and then in the local copy.
func (m *WriteThrough) Clear(ctx context.Context, id uint64) error {
	return m.write(ctx, id, 0, (*Bitmap).Clear)
}

func (m *WriteThrough) write(ctx context.Context, id uint64, bit int, locally func(*Bitmap, uint64) error) error {
	if err := m.local.Load().check(id); err != nil {
		return err
	}
	// A write that its caller has stopped waiting for keeps its turn until Redis answers.
	return pipe.Interruptibly(ctx, func() error {
		stripe := m.writing[id%uint64(len(m.writing))]
		if err := stripe.Acquire(ctx, 1); err != nil {
			return err
		}
		defer stripe.Release(1)
		if err := m.access.Acquire(ctx, 1); err != nil {
			return err
		}
		defer m.access.Release(1)
		if err := setBitScript.Run(ctx, m.client.Universal(), []string{m.key}, id, bit).Err(); pipe.WrongType(err) {
			return notAString(m.key)
		} else if err != nil {
			return pipe.Classify(ctx, err)
		}
		return locally(m.local.Load(), id)
	})
}
