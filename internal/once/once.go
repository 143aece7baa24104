// Package once runs the work for a key in one process at a time, until it has
// succeeded. A lease on the key keeps others out meanwhile, and the filter
// remembers the success.
package once

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/store"
)

const (
	// LeaseLife is how long others wait for a process that has died.
	LeaseLife   = 5 * time.Second
	renewPeriod = time.Second
	// safeFor ends the work's context a little before others can take the lease.
	safeFor                  = LeaseLife - 500*time.Millisecond
	firstPause, longestPause = 2 * time.Millisecond, 100 * time.Millisecond
)

// Filter is what Once needs of a Shared or a Remote, for one key.
type Filter struct {
	// Present finds every key that was stored before the call.
	Present func(context.Context) (bool, error)
	// Store returns nil when the key is in Redis.
	Store func(context.Context) error
	// LowerCase says that keys which differ only in case are one key.
	LowerCase bool
}

// Runner is safe for concurrent use.
type Runner struct {
	Store *store.Filter
	// Lifetime ends when the handle is closed.
	Lifetime context.Context

	mu sync.Mutex
	// turns has a channel for each key that a call here is busy with. Other calls
	// wait for it to be closed, so that only one in a process asks Redis.
	turns map[protocol.Job]chan struct{}
}

// jobOf does not use the filter's digest, which a Replace can change.
func jobOf(key probe.Keys, lowerCase bool) protocol.Job {
	h := probe.Hasher{Hash: probe.Hash{Algorithm: probe.MetroHash, Wide: true}}
	d := h.HashKey(key.Type, key.First)
	if lowerCase && !key.Type.Integer() {
		d = h.HashString(strings.ToLower(key.Type.Bytes(key.First)))
	}
	return protocol.Job(fmt.Sprintf("once:%016x%016x", d.Lo, d.Hi))
}

// Run is Once, for a key that its caller has not found.
func (r *Runner) Run(ctx context.Context, key probe.Keys, f Filter, do func(context.Context) error) (ran bool, err error) {
	ctx, cancel := pipe.CancelOnClose(ctx, r.Lifetime)
	defer cancel()
	job, owner := jobOf(key, f.LowerCase), store.NewID()
	endTurn, err := r.awaitTurn(ctx, job)
	if err != nil {
		return false, err
	}
	defer endTurn()
	mayHold := false
	defer func() {
		if mayHold { // it also ends by itself
			pipe.CleanUp(ctx, func(ctx context.Context) { _ = r.Store.Lease(ctx, store.Release, job, owner, 0) })
		}
	}()
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		asked := time.Now()
		err := r.Store.Lease(ctx, store.Take, job, owner, LeaseLife)
		if mayHold = !errors.Is(err, protocol.ErrLeased); mayHold && err != nil {
			return false, err
		} else if mayHold {
			leased, stop := r.renewing(ctx, job, owner, asked)
			defer stop()
			var unstored bool
			ran, unstored, err = runLeased(leased, f, do)
			mayHold = !unstored // a key that may yet arrive gets the rest of the lease to do so
			return ran, err
		}
		if present, err := f.Present(ctx); present || err != nil {
			return false, err
		}
		if !pipe.Sleep(ctx, pause) {
			return false, context.Cause(ctx)
		}
	}
}

func runLeased(ctx context.Context, f Filter, do func(context.Context) error) (ran, unstored bool, err error) {
	// The last holder may have succeeded since the caller looked.
	if present, err := f.Present(ctx); present || err != nil {
		return false, false, err
	}
	if ctx.Err() != nil {
		return false, false, context.Cause(ctx)
	}
	if err := do(ctx); err != nil {
		if cause := context.Cause(ctx); errors.Is(cause, fault.ErrInterrupted) && !errors.Is(err, cause) {
			err = errors.Join(err, cause)
		}
		return true, false, err
	}
	// Work that is done must be remembered, even if its caller has stopped waiting.
	if err := f.Store(context.WithoutCancel(ctx)); err != nil {
		return true, true, fmt.Errorf("bloomsync: the work is done, but its key may not be stored: %w", err)
	}
	return true, false, nil
}

func (r *Runner) awaitTurn(ctx context.Context, job protocol.Job) (end func(), err error) {
	for {
		r.mu.Lock()
		turn, taken := r.turns[job]
		if !taken {
			if turn = make(chan struct{}); r.turns == nil {
				r.turns = map[protocol.Job]chan struct{}{}
			}
			r.turns[job] = turn
		}
		if r.mu.Unlock(); !taken {
			return func() {
				r.mu.Lock()
				defer r.mu.Unlock()
				delete(r.turns, job)
				close(turn)
			}, nil
		}
		select {
		case <-turn:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// renewing keeps a lease that was asked for at a time, until stop. The context
// ends when the lease is lost, or could be for all that Redis has confirmed.
func (r *Runner) renewing(ctx context.Context, job protocol.Job, owner string, asked time.Time) (leased context.Context, stop func()) {
	leased, end := context.WithCancelCause(ctx)
	lose := func() { end(fault.New(fault.ErrInterrupted, "%q: the lease on the key was lost", r.Store.Name)) }
	unconfirmed := time.AfterFunc(time.Until(asked.Add(safeFor)), lose)
	if time.Since(asked) >= safeFor {
		lose()
	}
	// Work can outlast its context, and must keep others out for as long as it runs.
	stopRenewing := pipe.Every(context.WithoutCancel(ctx), renewPeriod, func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, renewPeriod)
		defer cancel()
		asked := time.Now()
		if err := r.Store.Lease(ctx, store.Renew, job, owner, LeaseLife); err == nil {
			unconfirmed.Reset(time.Until(asked.Add(safeFor)))
		} else if errors.Is(err, protocol.ErrLeased) {
			lose()
		}
	})
	return leased, func() {
		stopRenewing()
		unconfirmed.Stop()
		end(nil)
	}
}
