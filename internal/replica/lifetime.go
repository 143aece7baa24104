package replica

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/store"
)

const (
	// closePatience is patience for Close, and offlinePatience for an Open that can do without Redis.
	closePatience   = 2 * time.Second
	offlinePatience = 2 * time.Second
	// stopPatience is how long Close waits for goroutines. One that is in a
	// command on a silent connection ends by itself, at the client's read timeout.
	stopPatience = 250 * time.Millisecond
)

// Open loads the filter and starts to follow it.
func Open(ctx context.Context, f *store.Filter, config Config) (*Replica, error) {
	r := start(f, config)
	var (
		damagedAt time.Time
		limit     time.Duration
	)
	repairPatience := protocol.RepairPatience
	if config.CanScan {
		repairPatience += patience // after which it starts the filter over
	}
	if config.Offline {
		limit = offlinePatience
	}
	err := r.await(ctx, limit, func(m *protocol.Replica) (bool, error) {
		done, err := m.Opened()
		if err != nil && damagedAt.IsZero() {
			damagedAt = time.Now()
		}
		return done || err != nil && time.Since(damagedAt) > repairPatience, err
	})
	if err == nil && config.Grace.Stated {
		err = r.Sync(ctx, false) // the period is stored before the next exchange
	}
	if err == nil || config.Offline && !protocol.AboutData(err) && !pipe.Refusal(err) && !errors.Is(ctx.Err(), context.Canceled) {
		return r, nil
	}
	r.shutDown(ctx)
	return nil, err
}

// Close flushes, puts back what Redis has lost, and stops.
func (r *Replica) Close(ctx context.Context) error {
	if ctx.Err() != nil {
		// As after a signal: the caller is shutting down, and still wants its keys sent.
		ctx = context.WithoutCancel(ctx)
	}
	var again bool
	if r.tell(func(m *protocol.Replica) { again = !m.BeginClose() }); again {
		return nil
	}
	err := r.flush(ctx, closePatience, true)
	if err == nil && !r.config.ReadOnly {
		err = r.leaveWhole(ctx)
	}
	if unsent := r.shutDown(ctx); err != nil && unsent > 0 {
		return fmt.Errorf("bloomsync: closed with %d keys unsent: %w", unsent, err)
	}
	return err
}

// leaveWhole takes one last look, in case Redis has just lost what only this replica holds.
func (r *Replica) leaveWhole(ctx context.Context) error {
	var exchange uint64
	r.tell(func(m *protocol.Replica) { exchange = m.LastLook() })
	looking, cancel := context.WithTimeout(ctx, closePatience/2)
	defer cancel()
	// With Redis out of reach, only unsent keys are an error.
	_ = r.await(looking, 0, func(m *protocol.Replica) (bool, error) { return m.Looked(exchange), nil })
	r.movedAt.Store(time.Now().UnixNano())
	err := r.await(ctx, closePatience, func(m *protocol.Replica) (bool, error) {
		if done, err := m.Repaired(); done || time.Since(time.Unix(0, r.movedAt.Load())) < patience {
			return done, err
		}
		return true, fmt.Errorf("no progress in %v", patience) // though Redis answers
	})
	if err != nil {
		return fault.Stale(fmt.Errorf("closed before what Redis has lost could be put back: %w", err))
	}
	tidying, cancel := context.WithTimeout(ctx, closePatience)
	defer cancel()
	_ = r.await(tidying, 0, (*protocol.Replica).Tidied) // the log holds the keys either way
	return nil
}

// shutDown stops the work and returns the number of keys left in the queue.
func (r *Replica) shutDown(ctx context.Context) (unsent int) {
	r.tell(func(m *protocol.Replica) {
		unsent = m.Status(time.Now()).Backlog
		m.Close()
		r.stop()
	})
	r.timer.Stop()
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		r.bell.leave(r)
		r.running.Wait()
	}()
	ctx, cancel := context.WithTimeout(ctx, stopPatience)
	defer cancel()
	select {
	case <-stopped:
	case <-ctx.Done():
	}
	return unsent
}
