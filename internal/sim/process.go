package sim

import (
	"context"
	"log/slog"
	"net"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"

	"github.com/bloomsync/bloomsync"
)

const (
	name    = "f"
	metaKey = "bloomsync:{f}:meta"
	logKey  = "bloomsync:{f}:log"
)

// role is the handle that a process opens.
type role string

const (
	shared   role = "Shared"
	readOnly role = "ReadOnly"
	remote   role = "Remote"
)

// handle is what Shared and Remote have in common.
type handle interface {
	AddBatch(context.Context, []string) error
	AddIfNewBatch(context.Context, []string, []bool) error
	Once(context.Context, string, func(context.Context) error) (bool, error)
	Flush(context.Context) error
	Close(context.Context) error
}

// process is one program, with a client of its own.
type process struct {
	world     *world
	id        int
	role      role
	hasSource bool
	grace     time.Duration // that it has stated, or 0
	rdb       *redis.Client
	ctx       context.Context // ends when it stops
	kill      context.CancelFunc

	link        link
	conns       map[*conn]bool
	frozenUntil time.Time
	closing     bool
	dead        bool

	handle  handle // nil until it has opened
	replica *bloomsync.Shared[string]
	remote  *bloomsync.Remote[string]

	unflushed []*batch
	held      []*batch // that its replica is known to have had, or that its Remote has added
	syncs     []span
	closed    span // of a Close that returned nil; zero until then
}

func (w *world) newProcess(r role) *process {
	p := &process{world: w, id: len(w.processes) + 1, role: r, link: link{server: w.master}, conns: map[*conn]bool{}}
	if w.deposed != nil && w.rand.IntN(3) == 0 {
		p.link.server = w.deposed
	}
	p.ctx, p.kill = context.WithCancel(context.Background())
	// Equal bounds leave go-redis no room for a random pause. The odd times keep its
	// timers apart from the library's, since Go fires those of one instant in random order.
	const backoff, timeout = 20*time.Millisecond + 7919, 2*time.Second + 104729
	p.rdb = redis.NewClient(&redis.Options{
		Dialer: p.dial, Protocol: 2, DisableIdentity: true, PoolSize: 50, ReadTimeout: timeout,
		MinRetryBackoff: backoff, MaxRetryBackoff: backoff, ReadBufferSize: 1024, WriteBufferSize: 1024, PipelinePoolSize: -1,
		MaintNotificationsConfig: &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
	})
	w.processes = append(w.processes, p)
	return p
}

func (p *process) dial(context.Context, string, string) (net.Conn, error) {
	p.world.mu.Lock()
	defer p.world.mu.Unlock()
	c := &conn{process: p, arrived: make(chan struct{}, 1)}
	p.conns[c] = true
	return c, nil
}

// stop ends the process at once: nothing more gets out of it. The caller holds mu.
func (p *process) stop() {
	p.dead, p.link.refused, p.frozenUntil = true, true, time.Time{}
	handle := p.handle
	go func() {
		p.kill()
		_ = p.rdb.Close()
		if handle != nil {
			_ = handle.Close(p.ctx)
		}
	}()
}

func (w *world) alive() (alive []*process) {
	for _, p := range w.processes {
		if !p.dead {
			alive = append(alive, p)
		}
	}
	return alive
}

// call runs do on a goroutine of its own, and then report under mu, unless the process has died.
func (p *process) call(what string, do func(context.Context) error, report func(took span, err error)) {
	w, began := p.world, p.world.now()
	ctx, cancel := context.WithTimeout(p.ctx, between(w.rand, 10*time.Second, 11*time.Second))
	if !w.calm && w.rand.IntN(10) == 0 {
		w.disturbed = true
		w.after(between(w.rand, 0, pick(w.rand, 20*time.Millisecond, time.Second)), cancel)
	}
	w.log("p%d %s", p.id, what)
	w.calls++
	go func() {
		defer cancel()
		err := do(ctx)
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.calls--; p.dead {
			err = errDied
		} else {
			w.log("p%d %s: %v", p.id, what, err)
		}
		report(span{began, w.now()}, err)
		raise(w.wake)
	}()
}

// events is a log handler that traces a replica's events and counts its recoveries.
type events struct {
	slog.Handler
	process *process
}

func (events) Enabled(context.Context, slog.Level) bool { return true }

func (e events) Handle(_ context.Context, r slog.Record) error {
	w, text, cause := e.process.world, r.Message, ""
	r.Attrs(func(a slog.Attr) bool {
		switch a.Key {
		case "cause":
			text += ": " + a.Value.String()
		case "error":
			cause = a.Value.String()
		}
		return true
	})
	w.mu.Lock()
	defer w.mu.Unlock()
	if !e.process.dead {
		w.count(text)
		w.log("  p%d %s %s", e.process.id, text, cause)
	}
	return nil
}
