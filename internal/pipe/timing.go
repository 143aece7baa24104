package pipe

import (
	"context"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
)

// Sleep waits for d, and reports false if ctx ends first.
func Sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}

// Every calls do each period, until the returned function is called.
func Every(ctx context.Context, period time.Duration, do func(context.Context)) (stop func()) {
	ctx, stop = context.WithCancel(ctx)
	go func() {
		for Sleep(ctx, period) {
			do(ctx)
		}
	}()
	return stop
}

const (
	// cleanupLimit bounds the undoing of a call's work.
	cleanupLimit = 5 * time.Second
	// cleanupWait is how long a call whose context has ended still waits for that.
	// It is enough for a server that answers, so that a program can exit at once.
	cleanupWait = 50 * time.Millisecond
)

// CleanUp runs undo, which outlives ctx by a few seconds if it must.
func CleanUp(ctx context.Context, undo func(context.Context)) {
	undoing, finished := context.WithTimeout(context.WithoutCancel(ctx), cleanupLimit)
	go func() {
		defer finished()
		undo(undoing)
	}()
	select {
	case <-undoing.Done():
	case <-ctx.Done():
		Sleep(undoing, cleanupWait)
	}
}

// CancelOnClose returns a child of ctx that also ends, with ErrClosed, when lifetime does.
func CancelOnClose(ctx, lifetime context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(lifetime, func() { cancel(fault.ErrClosed) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}
