// Package sim runs the library, go-redis and the real Lua scripts against
// miniredis on a simulated clock and network. One seed draws the processes, their
// calls and the faults. An oracle that shares no code with the library keeps the
// history and checks the promises of docs/guarantees.md.
package sim

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing/synctest"
	"time"
)

// world is one schedule. Only its scheduler moves packets, one event at a time,
// and it lets all goroutines come to rest after each.
type world struct {
	rand    *rand.Rand // draws the schedule
	netRand *rand.Rand // draws delays and accidents
	setup   setup
	start   time.Time
	verbose bool

	// mu is held by the scheduler while it acts, and by calls while they report.
	mu       sync.Mutex
	wake     chan struct{}
	events   []event // in order
	written  []*conn
	touched  *process // has just received something
	fuses    []*fuse
	requests int
	traffic  int // in bytes

	master, deposed *server // deposed is nil unless there are two masters
	servers         []*server
	snapshots       []snapshot
	processes       []*process
	calls           int // in progress

	oracle
	trace  []traceLine
	counts map[string]int
}

type event struct {
	at time.Time
	do func()
}

func (w *world) after(d time.Duration, do func()) {
	e := event{time.Now().Add(d), do}
	i := len(w.events)
	for i > 0 && w.events[i-1].at.After(e.at) {
		i--
	}
	w.events = slices.Insert(w.events, i, e)
}

// runUntil schedules events until done, or for at most limit. The caller holds mu.
func (w *world) runUntil(limit time.Duration, done func() bool) {
	timer := time.NewTimer(limit)
	defer timer.Stop()
	for end := time.Now().Add(limit); ; {
		w.mu.Unlock()
		synctest.Wait()
		w.mu.Lock()
		if w.touched != nil {
			w.checkHeldKeys(w.touched)
			w.touched = nil
		}
		w.sendWritten()
		next := end
		if len(w.events) > 0 && w.events[0].at.Before(end) {
			next = w.events[0].at
		}
		switch wait := time.Until(next); {
		case done != nil && done() || wait <= 0 && next.Equal(end):
			return
		case wait <= 0:
			e := w.events[0]
			w.events = w.events[1:]
			e.do()
		default:
			timer.Reset(wait)
			w.mu.Unlock()
			select {
			case <-timer.C:
			case <-w.wake:
			}
			w.mu.Lock()
		}
	}
}

func (w *world) pass(d time.Duration) { w.runUntil(d, nil) }

// fuse is a fault that waits for a number of commands, and so lands in the middle of some work.
type fuse struct {
	commands int
	fault    func()
}

func (w *world) burnFuses() {
	for i := 0; i < len(w.fuses); i++ {
		f := w.fuses[i]
		if f.commands--; f.commands < 0 {
			w.fuses = slices.Delete(w.fuses, i, i+1)
			i--
			f.fault()
		}
	}
}

func between(r *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(r.Int64N(int64(most-least)))
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

type traceLine struct {
	at   time.Duration
	text string
}

// note adds to the last line of the trace.
func (w *world) note(format string, args ...any) {
	w.trace[len(w.trace)-1].text += fmt.Sprintf(format, args...)
}

func (w *world) log(format string, args ...any) {
	w.trace = append(w.trace, traceLine{time.Since(w.start), fmt.Sprintf(format, args...)})
}

// detail logs single commands, if the trace is to have them.
func (w *world) detail(text func() string) {
	if w.verbose {
		w.log("    %s", text())
	}
}

func (w *world) count(what string) { w.counts[what]++ }

var randomIDs = regexp.MustCompile(`[0-9a-f]{16,}|\n`)

// story is the trace as text, less what differs between runs of one seed.
func (w *world) story() string {
	for i := range w.trace {
		w.trace[i].text = randomIDs.ReplaceAllString(w.trace[i].text, "…")
	}
	slices.SortFunc(w.trace, func(a, b traceLine) int { return cmp.Or(cmp.Compare(a.at, b.at), cmp.Compare(a.text, b.text)) })
	var text strings.Builder
	for _, line := range w.trace {
		fmt.Fprintf(&text, "%10.6f %s\n", line.at.Seconds(), line.text)
	}
	return text.String()
}
