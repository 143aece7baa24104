package store

import (
	"cmp"
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bloomsync/bloomsync/internal/pipe"
)

// commandsPerTrip is for small commands.
const commandsPerTrip = 256

// inTrips sends the commands that queue gives for each of n items, a few hundred at a time.
func inTrips(ctx context.Context, send func(context.Context, func(*pipe.Batch)) error, n int, queue func(b *pipe.Batch, i int)) error {
	for first := 0; first < n; first += commandsPerTrip {
		err := send(ctx, func(b *pipe.Batch) {
			for i := first; i < min(n, first+commandsPerTrip); i++ {
				queue(b, i)
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// pace sizes the round trips of a transfer to its link. A trip that is too large
// runs into the client's read timeout, and holds up the log's on the same link.
type pace struct {
	mu       sync.Mutex
	bytes    int
	fastest  time.Duration
	timeouts int // in a row
}

const (
	tripTime, longestTrip                = 200 * time.Millisecond, time.Second
	firstTrip, smallestTrip, largestTrip = 64 << 10, 8 << 10, 1 << 20
	mostTimeouts                         = 3
	// shardsPerTrip bounds a worker's buffers.
	shardsPerTrip = 4
)

func (p *pace) size() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.bytes
}

// trip runs one of so many bytes. It returns again if it should be made again, with the new size.
func (p *pace) trip(bytes int, send func() error) (again bool, err error) {
	began := time.Now()
	err = send()
	p.mu.Lock()
	defer p.mu.Unlock()
	if errors.Is(err, os.ErrDeadlineExceeded) && p.timeouts < mostTimeouts {
		p.timeouts, p.bytes = p.timeouts+1, max(smallestTrip, bytes/4)
		return true, nil
	}
	if err == nil {
		p.adjust(bytes, time.Since(began))
	}
	return false, err
}

// adjust aims for trips that take tripTime more than the fastest, which may be all
// latency. It may also be all bytes, so none is planned that could take over longestTrip.
func (p *pace) adjust(bytes int, took time.Duration) {
	took = max(took, time.Microsecond)
	p.timeouts, p.fastest = 0, min(took, cmp.Or(p.fastest, took))
	factor := min(tripTime.Seconds()/max(took-p.fastest, time.Microsecond).Seconds(), longestTrip.Seconds()/took.Seconds())
	if fits := int(min(largestTrip, float64(bytes)*factor)); factor < 1 {
		p.bytes = max(smallestTrip, fits)
	} else {
		p.bytes = min(4*p.bytes, max(p.bytes, fits))
	}
}

// transfer calls move on a few shards at a time, with a buffer of size bytes for
// each, and first bytes in its first trip. On a fast link a second worker keeps Redis busy while the first copies.
func transfer(ctx context.Context, shards []int, size, first int, move func(ctx context.Context, p *pace, shards []int, buffers [][]byte) error) error {
	p, mu := &pace{bytes: first}, sync.Mutex{}
	take := func() (part []int) {
		mu.Lock()
		defer mu.Unlock()
		n := min(len(shards), max(1, min(shardsPerTrip, p.size()/size)))
		part, shards = shards[:n], shards[n:]
		return part
	}
	work := func(ctx context.Context, more func() bool) error {
		var buffers [][]byte
		for more() {
			part := take()
			if len(part) == 0 {
				break
			}
			for len(buffers) < len(part) {
				buffers = append(buffers, make([]byte, size))
			}
			if err := move(ctx, p, part, buffers); err != nil {
				return err
			}
		}
		return nil
	}
	fast := func() bool { return p.size() == largestTrip }
	for len(shards) > 0 {
		if err := work(ctx, func() bool { return !fast() || len(shards) <= shardsPerTrip }); err != nil || len(shards) == 0 {
			return err
		}
		workers, ctx := errgroup.WithContext(ctx)
		workers.Go(func() error { return work(ctx, fast) })
		workers.Go(func() error { return work(ctx, fast) })
		if err := workers.Wait(); err != nil {
			return err
		}
	}
	return nil
}
