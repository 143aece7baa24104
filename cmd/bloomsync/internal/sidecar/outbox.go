package sidecar

import (
	"bytes"
	"errors"
	"net"
	"os"
	"sync"
	"time"
)

// outbox sends replies without holding up reads for long. Some clients send a
// whole pipeline before they read anything, and both sides would wait for ever.
type outbox struct {
	socket net.Conn
	budget *memoryBudget // for the replies that wait

	mu       sync.Mutex
	waiting  [][]byte
	draining bool
	drained  sync.WaitGroup
}

var errUnread = errors.New("the client leaves too many replies unread")

// getQueuedBytes includes the reply's slot in the queue.
func getQueuedBytes(reply []byte) int { return cap(reply) + 64 }

// send keeps no reference to reply.
func (o *outbox) send(reply []byte) error {
	rest, err := o.writeDirectly(reply)
	if len(rest) == 0 || err != nil {
		return err
	}
	rest = bytes.Clone(rest)
	// A client that reads, but more slowly than replies are made, frees memory within the timeout.
	if !o.budget.acquire(getQueuedBytes(rest), time.Second) {
		return errUnread
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.waiting = append(o.waiting, rest)
	_ = o.socket.SetWriteDeadline(time.Now().Add(stallTimeout))
	if !o.draining {
		o.draining = true
		o.drained.Go(o.drain)
	}
	return nil
}

// writeDirectly returns the part of reply that must be queued.
func (o *outbox) writeDirectly(reply []byte) (rest []byte, err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	// The deadline is set anew only once it has passed, which spares most writes a timer.
	for tries := 0; !o.draining && tries < 2; tries++ {
		n, err := o.socket.Write(reply)
		reply = reply[n:]
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return nil, err
		}
		_ = o.socket.SetWriteDeadline(time.Now().Add(10 * time.Millisecond))
	}
	return reply, nil
}

// drain ends the connection if the client neither reads nor sends for too long.
func (o *outbox) drain() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for len(o.waiting) > 0 {
		reply := o.waiting[0]
		o.waiting[0], o.waiting = nil, o.waiting[1:]
		o.mu.Unlock()
		for rest := reply; len(rest) > 0; {
			_ = o.socket.SetWriteDeadline(time.Now().Add(stallTimeout))
			n, err := o.socket.Write(rest)
			if rest = rest[n:]; err != nil && n == 0 {
				_ = o.socket.Close()
				break
			}
		}
		o.budget.release(getQueuedBytes(reply))
		o.mu.Lock()
	}
	o.draining = false
	_ = o.socket.SetWriteDeadline(time.Now())
}
