// Package retry repeats failed operations with exponential backoff.
package retry

import (
	"context"
	"errors"
	"math"
	"time"
)

// NoTimeout makes Run retry until its context ends.
const NoTimeout time.Duration = math.MaxInt64

// Backoff is the delay after a number of consecutive failures.
func Backoff(failureCount int) time.Duration {
	return min(5*time.Millisecond<<min(failureCount, 8), 500*time.Millisecond)
}

// Run calls attempt until it succeeds, its error is not retryable, timeout has passed or ctx ends.
func Run(ctx context.Context, timeout time.Duration, isRetryable func(error) bool, attempt func() error) error {
	start := time.Now()
	for failureCount := 0; ; failureCount++ {
		err := attempt()
		if err == nil || !isRetryable(err) || time.Since(start) >= timeout {
			return err
		}
		select {
		case <-time.After(Backoff(failureCount)):
		case <-ctx.Done():
			return errors.Join(context.Cause(ctx), err)
		}
	}
}
