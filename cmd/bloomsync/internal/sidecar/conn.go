package sidecar

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"time"
)

const (
	// maxIdleBufferBytes is the largest input buffer that is kept for the next request.
	maxIdleBufferBytes = 1 << 20
	// flushBytes is the size at which replies are sent before their batch has ended.
	flushBytes = 40 << 10

	// stallTimeout is how long a client may hold up a large request, a reply or its password.
	stallTimeout = 30 * time.Second
	idleInterval = time.Second
)

// readDeadline says what the socket's read deadline is for.
type readDeadline int

const (
	noDeadline readDeadline = iota
	expiredDeadline
	passwordDeadline
	pipelineDeadline // the end of a pipeline that has failures
	idleDeadline     // the connection holds part of the memory budget
)

// conn is one client. Its commands run one after another.
type conn struct {
	*Server
	ctx    context.Context
	cancel context.CancelCauseFunc
	socket net.Conn
	id     int64
	began  time.Time

	outbox        outbox
	parser        parser
	in, out       []byte
	queued        []byte // the requests of a transaction
	answers       []bool
	reservedBytes int // of the memory budget

	deadline    readDeadline
	idleCount   int       // of idle deadlines since the last read
	unsentSince time.Time // of the first call to the store since the last flush
	failures    *pipelineFailures

	name     string
	resp3    bool
	admitted bool // it has given the password, or needs none
	leaving  bool
	run      run
	tx       *transaction
}

func newConn(ctx context.Context, s *Server, socket net.Conn) *conn {
	c := &conn{Server: s, socket: socket, id: s.lastID.Add(1), began: time.Now(), in: make([]byte, 0, 4<<10), admitted: s.Password == ""}
	c.ctx, c.cancel = context.WithCancelCause(ctx)
	c.outbox.socket, c.outbox.budget, c.parser.growArgs = socket, s.budget, c.growArgs
	return c
}

// serve reads no more once stop has ended.
func (c *conn) serve(stop context.Context) {
	defer c.cancel(nil)
	defer context.AfterFunc(stop, func() {
		_ = c.socket.SetReadDeadline(time.Now())
		time.AfterFunc(lastCalls+time.Second, func() { _ = c.socket.Close() })
	})()
	_ = c.socket.SetWriteDeadline(time.Now()) // see outbox
	for !c.leaving {
		c.setReadDeadline()
		if stop.Err() != nil {
			break
		}
		n, err := c.socket.Read(c.in[len(c.in):cap(c.in)])
		if errors.Is(err, os.ErrDeadlineExceeded) && c.handleReadTimeout() {
			continue
		} else if err != nil {
			break
		}
		c.in, c.idleCount = c.in[:len(c.in)+n], 0
		c.flush()
		if err := c.answerAll(); err != nil {
			c.fail(err)
			c.leaving = true
		}
		// After a failure the next read comes first: a request that follows the error's reply is not part of the pipeline.
		if c.failures == nil {
			c.flush()
		}
	}
	c.in, c.queued = nil, nil
	c.trimBuffers()
	c.flush()
	c.outbox.drained.Wait()
	if c.leaving {
		hangUp(c.socket, nil)
	}
	_ = c.socket.Close()
}

// setReadDeadline leaves a deadline that has not expired, which spares most reads a timer.
func (c *conn) setReadDeadline() {
	kind, timeout := noDeadline, time.Duration(0)
	switch {
	case !c.admitted:
		kind, timeout = passwordDeadline, stallTimeout-time.Since(c.began)
	case c.failures != nil:
		kind, timeout = pipelineDeadline, pipelineGap
	case c.reservedBytes > 0:
		kind, timeout = idleDeadline, idleInterval
	}
	if kind == c.deadline && kind != pipelineDeadline {
		return
	}
	var deadline time.Time
	if kind != noDeadline {
		deadline = time.Now().Add(timeout)
	}
	c.deadline = kind
	_ = c.socket.SetReadDeadline(deadline)
}

// handleReadTimeout reports whether the connection stays open.
func (c *conn) handleReadTimeout() bool {
	kind := c.deadline
	c.deadline = expiredDeadline
	switch kind {
	case pipelineDeadline:
		if len(c.in) == 0 || c.failures.isExpired() {
			c.failures = nil
		}
		c.flush()
		return true
	case idleDeadline:
		c.idleCount++
		if c.idleCount == 2 { // the first interval began before the last read
			c.trimBuffers()
		}
		return c.idleCount <= int(stallTimeout/idleInterval)
	default:
		return false
	}
}

// answerAll runs the whole requests in the buffer, and makes room for more. An error ends the connection.
func (c *conn) answerAll() error {
	rest, wasFull := c.in, len(c.in) == cap(c.in)
	for !c.leaving {
		limit := maxRequest
		if !c.admitted {
			limit = maxUnauthenticatedRequestBytes
		}
		args, size, err := c.parser.next(rest, limit)
		if err != nil {
			c.finishRun()
			return err
		} else if size == 0 {
			break
		} else if len(args) > 0 {
			c.receive(args, rest[:size])
		}
		rest = rest[size:]
	}
	c.finishRun()
	switch size := cap(c.in); {
	case len(rest) == size:
		return c.resizeInput(rest, getGrownSize(size))
	case wasFull && size < ownBytes && c.resizeInput(rest, 2*size) == nil:
		return nil
	case size > maxIdleBufferBytes && len(rest) < ownBytes:
		return c.resizeInput(rest, ownBytes)
	case len(rest) < len(c.in):
		c.in = append(c.in[:0], rest...)
	}
	if c.reserveMemory(0) != nil {
		c.trimBuffers()
	}
	return nil
}

func getGrownSize(size int) int {
	if 2*size >= maxRequest {
		return maxRequest + 32 // room for the length that exceeds the limit
	}
	return 2 * size
}

// flush sends the replies so far. If that fails it closes the connection.
func (c *conn) flush() {
	c.unsentSince = time.Time{}
	if len(c.out) == 0 {
		return
	}
	if c.outbox.send(c.out) != nil {
		c.leaving = true
		_ = c.socket.Close()
	}
	c.out = c.out[:0]
}

// flushIfFull keeps a large reply from accumulating outside the memory budget.
func (c *conn) flushIfFull() {
	if len(c.out) >= flushBytes {
		c.flush()
	}
}

// hangUp reads on for a moment: closing on unread data would reset the connection, and the client might never see the last reply.
func hangUp(socket net.Conn, reply []byte) {
	_ = socket.SetDeadline(time.Now().Add(time.Second))
	if len(reply) > 0 {
		_, _ = socket.Write(reply)
	}
	if half, ok := socket.(interface{ CloseWrite() error }); ok && half.CloseWrite() == nil {
		_, _ = io.Copy(io.Discard, socket)
	}
	_ = socket.Close()
}
