package redistest

import (
	"context"
	"runtime/debug"
	"slices"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// Match picks commands.
type Match func(redis.Cmder) bool

// Named matches a command by its name, in lower case.
func Named(name string) Match { return func(cmd redis.Cmder) bool { return cmd.Name() == name } }

// Any matches every command.
func Any(redis.Cmder) bool { return true }

// Nth matches only the nth command, counted from 1, that m matches.
func (m Match) Nth(n int64) Match {
	var seen atomic.Int64
	return func(cmd redis.Cmder) bool { return m(cmd) && seen.Add(1) == n }
}

// Intercept has around make each round trip that holds a matching command. It
// can stage what happens before or after, repeat the trip, or fail it. If no
// command ever matches the test fails, since it has not tested what it says.
func Intercept(t T, client redis.UniversalClient, match Match, around func(send func() error) error) {
	var fired atomic.Bool
	stagedAt := debug.Stack()
	t.Cleanup(func() {
		if !fired.Load() {
			t.Fatalf("a staged fault never fired:\n%s", stagedAt)
		}
	})
	client.AddHook(hook{match, func(send func() error) error {
		fired.Store(true)
		return around(send)
	}})
}

// Before runs stage ahead of each round trip that holds a matching command.
func Before(t T, client redis.UniversalClient, match Match, stage func()) {
	Intercept(t, client, match, func(send func() error) error {
		stage()
		return send()
	})
}

// RoundTrips counts the client's round trips from now on.
func RoundTrips(client redis.UniversalClient) *atomic.Int64 {
	var n atomic.Int64
	client.AddHook(hook{Any, func(send func() error) error {
		n.Add(1)
		return send()
	}})
	return &n
}

type hook struct {
	match  Match
	around func(send func() error) error
}

func (hook) DialHook(next redis.DialHook) redis.DialHook { return next }

func (h hook) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		return h.trip([]redis.Cmder{cmd}, func() error { return next(ctx, cmd) })
	}
}

func (h hook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		return h.trip(cmds, func() error { return next(ctx, cmds) })
	}
}

func (h hook) trip(cmds []redis.Cmder, send func() error) error {
	if slices.ContainsFunc(cmds, h.match) {
		return h.around(send)
	}
	return send()
}
