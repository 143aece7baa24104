package sim

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
)

// link is the state of one process's network.
type link struct {
	server  *server
	silent  bool    // packets vanish
	refused bool    // connections are reset
	noise   float64 // the share of requests that meet an accident
	perByte time.Duration
}

// mostLate bounds how long after it was sent a command can run.
const mostLate = 6 * time.Second

// mostTraffic is a hundred times what a schedule takes. More is a loop or runaway growth.
const mostTraffic = 50 << 20

// request is a pipeline on its way.
type request struct {
	conn     *conn
	server   *server
	commands [][]string
	bytes    int
	order    string // the same in each run of a seed, unlike the library's random IDs
	replies  []byte
}

// sendWritten takes up what the processes have written since the last call.
func (w *world) sendWritten() {
	requests := make([]*request, len(w.written))
	for i, c := range w.written {
		requests[i] = &request{conn: c, commands: parseCommands(c.request), bytes: len(c.request)}
		if c.request, c.busy = c.request[:0], true; len(requests) > 1 {
			requests[i].order = requests[i].describe() + requests[i].pin() + requests[i].onceLeaseKey()
		}
	}
	w.written = w.written[:0]
	slices.SortFunc(requests, func(a, b *request) int {
		return cmp.Or(cmp.Compare(a.conn.process.id, b.conn.process.id), cmp.Compare(a.order, b.order), cmp.Compare(a.bytes, b.bytes))
	})
	for _, r := range requests {
		w.requests++
		r.conn.lastRequest = w.requests
		w.after(max(0, time.Until(r.conn.process.frozenUntil)), func() { w.send(r) })
	}
}

// describe names each command, and the kind of its first key.
func (r *request) describe() string {
	var text strings.Builder
	for _, args := range r.commands {
		key := args[min(1, len(args)-1)]
		if strings.HasPrefix(args[0], "eval") {
			key = args[3]
		}
		if key = key[strings.LastIndexByte(key, ':')+1:]; len(key) > 10 || len(args) == 1 {
			key = ""
		}
		text.WriteString(" " + args[0] + "(" + key + "/" + strconv.Itoa(len(args)) + ")")
	}
	return text.String()
}

// pin returns the digests of a pin, which tell apart Inserts that renew theirs at one instant.
func (r *request) pin() string {
	args := r.commands[0]
	if i := slices.IndexFunc(args, func(arg string) bool { return strings.HasPrefix(arg, "bloomsync:{f}:pins:") }); i >= 0 && i+2 < len(args) {
		return args[i+2]
	}
	return ""
}

// onceLeaseKey returns the key of a Once lease, which orders requests for different leases at one instant.
func (r *request) onceLeaseKey() string {
	args := r.commands[0]
	if i := slices.IndexFunc(args, func(arg string) bool { return strings.HasPrefix(arg, "bloomsync:{f}:lease:once:") }); i >= 0 {
		return args[i]
	}
	return ""
}

func (w *world) latency(l *link, bytes int) time.Duration {
	return between(w.netRand, 100*time.Microsecond, time.Millisecond) + l.perByte*time.Duration(bytes+100)
}

func (w *world) send(r *request) {
	p := r.conn.process
	if w.traffic += r.bytes + 500; w.traffic > mostTraffic {
		w.fail("the work is out of all proportion", "p%d:%s", p.id, r.describe())
		p.link.refused = true
	}
	r.server = p.link.server
	delay := min(mostLate, w.latency(&p.link, r.bytes))
	accident := ""
	if p.link.noise > 0 && w.netRand.Float64() < p.link.noise {
		accident = pick(w.netRand, "request lost", "reply lost", "reply cut", "cut halfway", "held halfway", "late", "reply late")
		w.count("network: " + accident)
		w.detail(func() string { return fmt.Sprintf("p%d %s:%s", p.id, accident, r.describe()) })
	}
	late, half := between(w.netRand, 0, mostLate-delay+1), w.netRand.IntN(len(r.commands))
	switch {
	case p.link.refused:
		w.after(delay, r.conn.reset)
	case p.link.silent || accident == "request lost":
	case accident == "cut halfway":
		w.after(delay, func() { w.run(r, half); r.conn.reset() })
	case accident == "reply lost":
		w.after(delay, func() { w.run(r, len(r.commands)) })
	case accident == "reply cut":
		w.after(delay, func() { w.run(r, len(r.commands)); r.conn.reset() })
	case accident == "reply late":
		w.after(delay, func() { w.run(r, len(r.commands)); w.reply(r.conn, r.replies, late) })
	default:
		if accident == "held halfway" {
			w.after(delay, func() { w.run(r, half) })
		}
		if accident != "" {
			delay += late // go-redis may time out and send it again, so that it runs twice
		}
		w.after(delay, func() { w.run(r, len(r.commands)); w.reply(r.conn, r.replies, 0) })
	}
}

// run executes the next n commands of r. A fault may come before any of them.
func (w *world) run(r *request, n int) {
	w.detail(func() string { return fmt.Sprintf("p%d → %s:%s", r.conn.process.id, r.server.name, r.describe()) })
	r.server.tick()
	for ; n > 0; n-- {
		w.burnFuses()
		args := r.commands[0]
		if r.commands = r.commands[1:]; args[0] == "subscribe" || args[0] == "unsubscribe" || args[0] == "ping" {
			r.replies = r.conn.pubSub(r.replies, args)
		} else {
			if args[0] == "unlink" {
				w.swept[args[1]] = true
			}
			r.replies = append(r.replies, r.server.execute(args, new(false))...)
		}
	}
}

func (c *conn) pubSub(replies []byte, args []string) []byte {
	if c.channels == nil {
		c.channels = map[string]bool{}
	}
	if args[0] == "ping" {
		return append(replies, "*2\r\n$4\r\npong\r\n$0\r\n\r\n"...)
	}
	for _, channel := range args[1:] {
		c.channels[channel] = args[0] == "subscribe"
		replies = append(appendBulk(appendBulk(append(replies, "*3\r\n"...), args[0]), channel), ":1\r\n"...)
	}
	return replies
}

func (w *world) reply(c *conn, reply []byte, late time.Duration) {
	p := c.process
	delay := w.latency(&p.link, len(reply)) + late
	if c.channels != nil {
		delay = max(delay, time.Until(c.lastAt))
	}
	c.lastAt = time.Now().Add(delay)
	w.after(delay, func() {
		if !p.link.silent && !c.broken {
			c.receive(reply)
			w.touched = p
		}
	})
}

func (w *world) publish(from *server, channel, message string) {
	for _, p := range w.processes {
		for c := range p.conns {
			if c.channels[channel] && p.link.server == from && !c.broken {
				w.reply(c, appendBulk(appendBulk(appendBulk([]byte("*3\r\n"), "message"), channel), message), 0)
				break
			}
		}
	}
}

// disconnect resets the connections that are in use, one at a time.
func (w *world) disconnect(p *process) {
	for i, c := range slices.SortedFunc(maps.Keys(p.conns), func(a, b *conn) int { return cmp.Compare(b.lastRequest, a.lastRequest) }) {
		if c.busy {
			w.after(time.Duration(100*p.id+i), c.reset)
		}
	}
}
