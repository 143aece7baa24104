package sim

import (
	"bytes"
	"io"
	"net"
	"os"
	"strconv"
	"time"
)

// conn is go-redis's end of a connection. What it writes waits for the
// scheduler. An idle conn is never broken, as go-redis checks for that before it
// uses one; so it makes no difference which of the pool's a request gets.
type conn struct {
	net.Conn // for the methods that go-redis never calls
	process  *process

	// Guarded by world.mu.
	request     []byte
	replies     bytes.Buffer
	arrived     chan struct{}
	deadline    time.Time
	busy        bool // a reply is due, or it is subscribed
	broken      bool
	handshaking bool // the reply to HELLO is unread
	channels    map[string]bool
	lastRequest int       // its number among all
	lastAt      time.Time // when the last reply arrives; none overtakes it
}

// Write answers the handshake at once, so that a new connection is as good as an old one.
func (c *conn) Write(p []byte) (int, error) {
	w := c.process.world
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case c.broken:
		return 0, io.EOF
	case bytes.HasPrefix(p, []byte("*2\r\n$5\r\nhello\r\n")):
		c.handshaking = true
		c.receive([]byte("*0\r\n"))
		return len(p), nil
	case len(c.request) == 0:
		w.written = append(w.written, c)
		raise(w.wake)
	}
	c.request = append(c.request, p...)
	return len(p), nil
}

func raise(signal chan struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}

func (c *conn) receive(reply []byte) {
	c.replies.Write(reply)
	c.busy = c.channels != nil
	raise(c.arrived)
}

func (c *conn) reset() {
	c.broken = true
	raise(c.arrived)
}

func (c *conn) Read(p []byte) (int, error) {
	w := c.process.world
	for {
		w.mu.Lock()
		thaw := c.process.frozenUntil.Add(time.Duration(c.lastRequest)) // one connection at a time
		frozen, left := time.Until(thaw), time.Hour
		if c.handshaking {
			// A freeze must not delay the handshake: all new connections would resume at one instant, in random order.
			frozen, c.handshaking = 0, false
		}
		if !c.deadline.IsZero() {
			left = time.Until(c.deadline)
		}
		var n int
		if frozen <= 0 {
			n, _ = c.replies.Read(p)
		}
		broken := c.broken
		w.mu.Unlock()
		switch {
		case frozen > 0:
			left = frozen
		case n > 0:
			return n, nil
		case broken:
			return 0, io.EOF
		case left <= 0:
			return 0, os.ErrDeadlineExceeded
		}
		timer := time.NewTimer(left)
		select {
		case <-c.arrived:
		case <-timer.C:
		}
		timer.Stop()
	}
}

func (c *conn) Close() error {
	c.process.world.mu.Lock()
	defer c.process.world.mu.Unlock()
	c.reset()
	delete(c.process.conns, c)
	return nil
}

func (c *conn) SetReadDeadline(t time.Time) error {
	c.process.world.mu.Lock()
	defer c.process.world.mu.Unlock()
	c.deadline = t
	return nil
}

func (c *conn) SetDeadline(t time.Time) error  { return c.SetReadDeadline(t) }
func (*conn) SetWriteDeadline(time.Time) error { return nil }
func (*conn) RemoteAddr() net.Addr             { return &net.TCPAddr{} }
func (*conn) LocalAddr() net.Addr              { return &net.TCPAddr{} }

// parseCommands splits a request, which go-redis has written whole.
func parseCommands(request []byte) (commands [][]string) {
	text := string(request)
	number := func() int {
		end := 1
		for text[end] != '\r' {
			end++
		}
		n, _ := strconv.Atoi(text[1:end])
		text = text[end+2:]
		return n
	}
	for text != "" {
		args := make([]string, number())
		for i := range args {
			n := number()
			args[i], text = text[:n], text[n+2:]
		}
		commands = append(commands, args)
	}
	return commands
}
