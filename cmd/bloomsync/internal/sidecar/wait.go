package sidecar

import (
	"context"
	"errors"
	"time"

	"github.com/bloomsync/bloomsync"
)

// What a connection does while a command waits for the store.

const (
	// flushDelay is how long a finished reply waits for later ones, to share their write.
	flushDelay = 10 * time.Millisecond
	// disconnectDelay is how long a command may wait after its client's EOF. It is not 0,
	// because a client that has only shut down its sending side looks the same.
	disconnectDelay = time.Second
	// pipelineGap is the pause in a client's requests that ends a pipeline.
	pipelineGap = 50 * time.Millisecond
	// failureLifetime lets a connection that never pauses notice the end of an outage.
	failureLifetime = time.Second
)

const errNotAttempted = refusal("TRYAGAIN command not attempted: an earlier command of this pipeline failed on the same server or filter")

var errDisconnected = errors.New("command cancelled: the client has closed its side of the connection")

// pipelineFailures is what the current pipeline has already waited for in vain.
type pipelineFailures struct {
	backends, names map[string]bool
	lastAt          time.Time
}

func (f *pipelineFailures) isExpired() bool { return time.Since(f.lastAt) > failureLifetime }

// callStore runs do, which may wait for name's store. do must not write replies: a timer sends the finished ones meanwhile.
func (c *conn) callStore(name []byte, do func(context.Context) error) error {
	if c.failures != nil && c.failures.isExpired() {
		c.failures = nil
	}
	if c.failures != nil && (c.failures.names[string(name)] || c.failures.backends[c.Store.Backend(string(name))]) {
		return errNotAttempted
	} else if c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	start := time.Now()
	if c.unsentSince.IsZero() {
		c.unsentSince = start
	}
	handshake := make(chan struct{})
	timer := time.AfterFunc(flushDelay-start.Sub(c.unsentSince), func() {
		c.flush()
		c.watchForDisconnect(handshake)
	})
	err := do(c.ctx)
	if !timer.Stop() {
		handshake <- struct{}{}
	}
	if err != nil && time.Since(start) >= flushDelay {
		c.recordFailure(string(name), err)
	}
	return err
}

// watchForDisconnect returns when it has received from finished.
func (c *conn) watchForDisconnect(finished <-chan struct{}) {
	for {
		select {
		case <-finished:
			return
		case <-time.After(disconnectDelay):
			if hasPeerClosed(c.socket) {
				c.cancel(errDisconnected)
			}
		}
	}
}

// recordFailure ignores errors that a later command would not have to wait for.
func (c *conn) recordFailure(name string, err error) {
	isAboutFilter := errors.Is(err, bloomsync.ErrCorrupt) || errors.Is(err, bloomsync.ErrIncomplete)
	if !isAboutFilter && !errors.Is(err, bloomsync.ErrTryAgain) {
		return
	}
	if c.failures == nil {
		c.failures = &pipelineFailures{backends: map[string]bool{}, names: map[string]bool{}}
	}
	c.failures.lastAt = time.Now()
	if isAboutFilter {
		c.failures.names[name] = true
	} else {
		c.failures.backends[c.Store.Backend(name)] = true
	}
}
