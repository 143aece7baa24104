package redistest

import (
	"net"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

// Proxy stands between clients and a server, and breaks their connections.
type Proxy struct {
	Addr string
	t    T

	mu    sync.Mutex
	links map[*link]bool
	cut   bool
	mute  bool
	delay time.Duration

	target    string
	rate      int       // of replies, in bytes a second over all connections; 0 for no limit
	busyUntil time.Time // when the replies so far will have passed
	replied   int64
}

type link struct {
	client, server net.Conn
	mute           bool // for good, like a connection whose peer has vanished
}

// Proxy starts a proxy in front of s.
func (s *Server) Proxy() *Proxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(s.t, err)
	p := &Proxy{Addr: listener.Addr().String(), t: s.t, target: s.Addr, links: map[*link]bool{}}
	s.t.Cleanup(func() {
		_ = listener.Close()
		p.Cut()
	})
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			p.connect(client)
		}
	}()
	return p
}

// Client returns a client that gives up on a silent connection in half a second.
func (p *Proxy) Client() *redis.Client {
	return NewClient(p.t, &redis.Options{Addr: p.Addr, ReadTimeout: withSlack(500 * time.Millisecond)})
}

func (p *Proxy) connect(client net.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cut {
		_ = client.Close()
		return
	}
	server, err := net.Dial("tcp", p.target)
	if err != nil {
		_ = client.Close()
		return
	}
	l := &link{client, server, p.mute}
	p.links[l] = true
	go p.relay(l, client, server)
	go p.relay(l, server, client)
}

func (p *Proxy) relay(l *link, from, to net.Conn) {
	for buf := make([]byte, 64<<10); ; {
		n, err := from.Read(buf)
		p.mu.Lock()
		mute, delay := l.mute, p.delay
		if from == l.server {
			delay += p.passReply(n)
		}
		p.mu.Unlock()
		if err == nil && !mute {
			time.Sleep(delay)
			_, err = to.Write(buf[:n])
		}
		if err != nil {
			p.change(func() { p.close(l) })
			return
		}
	}
}

// passReply returns how long bytes of reply take to pass the link.
func (p *Proxy) passReply(bytes int) time.Duration {
	if p.replied += int64(bytes); p.rate == 0 {
		return 0
	}
	wait := max(0, time.Until(p.busyUntil)) + time.Duration(bytes)*time.Second/time.Duration(p.rate)
	p.busyUntil = time.Now().Add(wait)
	return wait
}

func (p *Proxy) close(l *link) {
	_, _ = l.client.Close(), l.server.Close()
	delete(p.links, l)
}

func (p *Proxy) change(do func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	do()
}

// Cut closes all connections and refuses new ones.
func (p *Proxy) Cut() {
	p.change(func() {
		p.cut = true
		for l := range p.links {
			p.close(l)
		}
	})
}

// Mute leaves all connections, and new ones, half-open: they carry nothing.
func (p *Proxy) Mute() {
	p.change(func() {
		p.mute = true
		for l := range p.links {
			l.mute = true
		}
	})
}

// Slow delays all traffic.
func (p *Proxy) Slow(delay time.Duration) { p.change(func() { p.delay = delay }) }

// Throttle makes all replies share a link of so many bytes a second.
func (p *Proxy) Throttle(rate int) { p.change(func() { p.rate = rate }) }

// Replied is the bytes that the server has sent so far.
func (p *Proxy) Replied() (bytes int64) {
	p.change(func() { bytes = p.replied })
	return bytes
}

// MoveTo closes all connections and sends new ones to s, as a failover does.
func (p *Proxy) MoveTo(s *Server) {
	p.Cut()
	p.change(func() { p.target = s.Addr })
	p.Heal()
}

// Heal lets new connections work. Half-open ones stay so.
func (p *Proxy) Heal() { p.change(func() { p.cut, p.mute, p.delay = false, false, 0 }) }
