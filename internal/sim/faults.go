package sim

import (
	"strings"
	"time"
)

// fault is something that goes wrong. start returns what ends it, unless it ends by itself.
type fault struct {
	name  string
	start func(w *world) (undo func())
}

// lossyFaults is how many of the first faults make Redis drop writes. They are drawn more often.
const lossyFaults = 3

var faults = []fault{
	{"empty restart", func(w *world) func() { return w.restart(snapshot{}) }},
	{"restore", func(w *world) func() { return w.restart(w.earlierState()) }},
	{"two masters", (*world).split},
	{"silent partition", onLink(func(w *world, p *process) { p.link.silent = true })},
	{"partition", onLink(func(w *world, p *process) { p.link.refused = true; w.disconnect(p) })},
	{"noise", onLink(func(w *world, p *process) { p.link.noise = pick(w.rand, 0.05, 0.3) })},
	{"slow link", onLink(func(w *world, p *process) { p.link.perByte = pick[time.Duration](w.rand, 20, 200) * time.Microsecond })},
	{"freeze", (*world).freeze},
	{"crash", (*world).crash},
	{"eviction", (*world).evict},
	{"maxmemory", (*world).fillMemory},
	{"script flush", func(w *world) func() { clear(w.master.scripts); return nil }},
	{"clock step", (*world).stepClock},
}

// stage starts a fault, now or a few commands from now, and ends it later.
func (w *world) stage(f fault) {
	lasts := between(w.rand, 0, pick(w.rand, 300*time.Millisecond, 4*time.Second, 15*time.Second))
	start := func() {
		w.log("FAULT %s", f.name)
		w.count("fault: " + f.name)
		if undo := f.start(w); undo != nil {
			w.after(lasts, func() {
				if !w.calm {
					w.log("end of %s", f.name)
					undo()
				}
			})
		}
	}
	if w.rand.IntN(2) == 0 {
		start()
	} else {
		w.fuses = append(w.fuses, &fuse{w.rand.IntN(pick(w.rand, 8, 40)), start})
	}
}

// stopFaults ends every fault but a clock step, which may be for good.
func (w *world) stopFaults() {
	w.log("FAULTS STOP")
	w.rejoin()
	w.calm, w.fuses, w.master.full = true, nil, false
	for _, p := range w.alive() {
		p.link = link{server: w.master}
	}
}

func onLink(change func(*world, *process)) func(*world) func() {
	return func(w *world) func() {
		victims := w.alive()
		if len(victims) > 0 && w.rand.IntN(4) > 0 {
			victims = []*process{pick(w.rand, victims...)}
		}
		for _, p := range victims {
			w.note(" on p%d", p.id)
			change(w, p)
			w.disturbed = true
		}
		return func() {
			for _, p := range victims {
				if !p.dead {
					p.link = link{server: p.link.server}
				}
			}
		}
	}
}

// freeze holds all of a process's input and output, as SIGSTOP would.
func (w *world) freeze() func() {
	if alive := w.alive(); len(alive) > 0 {
		p := pick(w.rand, alive...)
		lasts := between(w.rand, time.Millisecond, 12*time.Second)
		if time.Until(p.frozenUntil) <= 0 {
			p.frozenUntil, w.disturbed = time.Now().Add(lasts), true
			w.note(" on p%d for %v", p.id, lasts.Round(time.Millisecond))
		}
	}
	return nil
}

func (w *world) crash() func() {
	if alive := w.alive(); len(alive) > 0 {
		p := pick(w.rand, alive...)
		w.note(" of p%d", p.id)
		p.stop()
		w.disturbed = true
	}
	return nil
}

// earlierState favours recent ones, as a replica that lags does.
func (w *world) earlierState() snapshot {
	s := w.snapshots[len(w.snapshots)-1-w.rand.IntN(min(len(w.snapshots), pick(w.rand, 2, 5, 100)))]
	w.note(" to the state of %.6f", s.at.Sub(w.start).Seconds())
	w.rollbacks = append(w.rollbacks, span{s.at.Sub(w.start), w.now()})
	return s
}

func (w *world) restart(from snapshot) func() {
	w.master.restart(from)
	w.lose()
	for _, p := range w.alive() {
		if p.link.server == w.master {
			w.disconnect(p)
		}
	}
	return nil
}

// split promotes a replica, while some processes stay with the old master.
func (w *world) split() func() {
	if w.deposed != nil {
		return nil
	}
	w.snapshots = append(w.snapshots, w.master.snapshot())
	w.deposed, w.master = w.master, w.addServer()
	if w.rand.IntN(4) == 0 {
		w.stepClock()
	}
	w.master.restart(w.earlierState())
	w.lose()
	w.splits = append(w.splits, span{w.now(), never})
	for _, p := range w.alive() {
		if w.rand.IntN(2) == 0 {
			w.moveToMaster(p)
		}
	}
	return w.rejoin
}

func (w *world) rejoin() {
	if w.deposed == nil {
		return
	}
	for _, p := range w.alive() {
		if p.link.server != w.master {
			w.moveToMaster(p)
		}
	}
	w.deposed, w.splits[len(w.splits)-1].to = nil, w.now()
	w.lose()
}

func (w *world) moveToMaster(p *process) {
	w.note(" p%d moves to %s", p.id, w.master.name)
	p.link.server = w.master
	w.disconnect(p)
}

func (w *world) evict() func() {
	w.master.tick()
	keys := w.master.keys()
	if len(keys) == 0 {
		return nil
	}
	key := pick(w.rand, keys...)
	w.note(" of %s", key)
	w.master.data.Del(key)
	w.evictions = append(w.evictions, w.now())
	w.expiryEvicted = w.expiryEvicted || strings.HasSuffix(key, ":expiry")
	if !w.master.data.Exists(metaKey) && !w.master.data.Exists(logKey) {
		w.lose() // nothing is left to show that there was a filter
	}
	return nil
}

func (w *world) fillMemory() func() {
	s := w.master
	s.full, w.disturbed = true, true
	return func() { s.full = false }
}

func (w *world) stepClock() func() {
	s := w.master
	s.clockError = pick(w.rand, -10*time.Minute, -3*time.Second, 3*time.Second, 2*time.Hour)
	w.note(" %s is off by %v", s.name, s.clockError)
	w.clockBehind, w.clockAhead = w.clockBehind || s.clockError < 0, w.clockAhead || s.clockError > 0
	if s.tick(); s.clockError > 0 && !s.data.Exists(metaKey) {
		w.lose() // a deadline or a tombstone has gone before its time
	}
	if s.clockError < 0 && w.rand.IntN(2) == 0 {
		return nil
	}
	// Whatever ends the faults, a clock that is ahead comes back.
	w.after(between(w.rand, 0, 10*time.Second), func() {
		w.log("%s's clock is right again", s.name)
		s.clockError = 0
	})
	return nil
}
