package sim

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/bloomsync/bloomsync"
)

var errDied = errors.New("the process has died")

// step is something that a process does.
type step struct {
	name   string
	weight int
	roles  []role // that can do it; nil for all
	do     func(*process)
}

var writers = []role{shared, remote}

var steps = []step{
	{"add and flush", 8, writers, func(p *process) { p.add(true) }},
	{"add", 2, writers, func(p *process) { p.add(false) }},
	{"flush", 1, writers, (*process).flush},
	{"claim", 3, writers, (*process).claim},
	{"once", 3, writers, (*process).once},
	{"look", 6, nil, (*process).look},
	{"load", 1, nil, func(p *process) { p.load(func(*bloomsync.Filter[string], error) {}) }},
	{"save", 2, writers, (*process).save},
	{"replace", 1, writers, (*process).replace},
	{"rebuild", 2, []role{shared}, (*process).rebuild},
	{"delete", 1, writers, (*process).remove},
	{"expire", 1, writers, (*process).expire},
	{"close", 1, nil, (*process).close},
}

func (w *world) startProcess(r role) {
	p, s := w.newProcess(r), w.setup
	create := bloomsync.CreateIfMissing(s.capacity, s.rate, bloomsync.Window(s.window))
	opts := []bloomsync.OpenOption{bloomsync.Logger(slog.New(events{process: p}))}
	if r == readOnly {
		opts = append(opts, bloomsync.ReadOnly())
	} else if opts = append(opts, create); s.mirror {
		opts = append(opts, bloomsync.Mirror())
	}
	if w.rand.IntN(4) == 0 {
		opts = append(opts, bloomsync.AllowOffline())
	}
	p.open("", func(ctx context.Context) (replica *bloomsync.Shared[string], asker *bloomsync.Remote[string], err error) {
		if r == remote && s.mirrorsLater {
			asker, err = bloomsync.OpenRemote[string](ctx, p.rdb, name, create, bloomsync.AllowUnmirrored())
		} else if r == remote {
			asker, err = bloomsync.OpenRemote[string](ctx, p.rdb, name, create)
		} else {
			replica, err = bloomsync.Open[string](ctx, p.rdb, name, opts...)
		}
		return replica, asker, err
	})
}

func (p *process) open(how string, open func(context.Context) (*bloomsync.Shared[string], *bloomsync.Remote[string], error)) {
	var (
		w       = p.world
		replica *bloomsync.Shared[string]
		asker   *bloomsync.Remote[string]
	)
	p.call(fmt.Sprintf("opens %s on %s %s", p.role, p.link.server.name, how), func(ctx context.Context) (err error) {
		replica, asker, err = open(ctx)
		return err
	}, func(_ span, err error) {
		if p.replica, p.remote = replica, asker; replica != nil {
			p.handle = replica
		} else if asker != nil {
			p.handle = asker
		}
		if err != nil {
			p.stop()
			w.closedEarly = true
		}
		w.created = w.created || err == nil && (replica == nil || replica.Status().Connected)
	})
}

func (p *process) add(flush bool) {
	w := p.world
	b := w.newBatch(pick(w.rand, leastKeys, leastKeys, 40, int(w.setup.capacity)))
	p.call("adds "+b.String(), func(ctx context.Context) error { return p.handle.AddBatch(ctx, b.keys) }, func(took span, err error) {
		switch {
		case err != nil:
			b.settled = took.to + mostLate
			if p.role == shared {
				b.settled = never // some of them may be queued
			}
		case p.role == remote:
			b.acknowledge(took.to)
			p.held = append(p.held, b)
		default:
			p.unflushed, p.held = append(p.unflushed, b), append(p.held, b)
			if flush {
				w.after(0, p.flush)
			}
		}
	})
}

func (p *process) flush() {
	batches := slices.Clone(p.unflushed)
	p.call("flushes", p.handle.Flush, func(took span, err error) {
		if err == nil {
			p.acknowledge(batches, took.to)
		}
	})
}

func (p *process) acknowledge(batches []*batch, at time.Duration) {
	for _, b := range batches {
		b.acknowledge(at)
	}
	p.unflushed = slices.DeleteFunc(p.unflushed, func(b *batch) bool { return b.acked != never })
}

// claim has up to three processes race for the same keys.
func (p *process) claim() {
	w := p.world
	c := &contest{batch: w.newBatch(leastKeys), winners: make([]int, leastKeys)}
	w.contests = append(w.contests, c)
	p.enter(c)
	for range w.rand.IntN(3) {
		w.after(between(w.rand, 0, pick(w.rand, time.Millisecond, 3*time.Second)), func() {
			if rival := w.anyReady(writers); rival != nil && !w.calm {
				rival.enter(c)
			}
		})
	}
}

func (p *process) enter(c *contest) {
	won := make([]bool, len(c.keys))
	c.pending++
	p.call("claims "+c.String(), func(ctx context.Context) error { return p.handle.AddIfNewBatch(ctx, c.keys, won) },
		func(took span, err error) { p.world.judgeClaim(p, c, won, took, err) })
}

// look asks for every batch, after a Sync where there is a copy to bring up to date.
func (p *process) look() { p.lookThen(func(error) {}) }

func (p *process) lookThen(then func(error)) {
	batches, keys := p.world.questions()
	found := make([]bool, len(keys))
	synced := false
	p.call("looks", func(ctx context.Context) error {
		if p.role == remote {
			synced = true
			return p.remote.TestBatch(ctx, keys, found)
		}
		if err := p.replica.Sync(ctx); err != nil {
			return err
		}
		synced = true
		return p.replica.TestBatch(keys, found)
	}, func(took span, err error) {
		if synced && !p.dead {
			p.world.judgeLookup(p, true, batches, found, took, err)
		}
		then(err)
	})
}

func (p *process) loadOnly(then func(*bloomsync.Filter[string], span, error)) {
	var f *bloomsync.Filter[string]
	p.call("loads", func(ctx context.Context) (err error) {
		f, err = bloomsync.Load[string](ctx, p.rdb, name)
		return err
	}, func(took span, err error) { then(f, took, err) })
}

func (p *process) load(then func(*bloomsync.Filter[string], error)) {
	batches, keys := p.world.questions()
	p.loadOnly(func(f *bloomsync.Filter[string], took span, err error) {
		if err == nil {
			found := make([]bool, len(keys))
			f.TestBatch(keys, found)
			p.world.judgeLookup(p, false, batches, found, took, nil)
		}
		then(f, err)
	})
}

// snapshotOf records a call that writes b with no replica.
func (p *process) snapshotOf(b *batch, r *removal) func(span, error) {
	return func(took span, err error) {
		if b.settled = took.to + mostLate; err == nil {
			b.acknowledge(took.to)
		}
		r.end(took.to, err)
	}
}

func (p *process) save() {
	w := p.world
	b := w.newBatch(leastKeys)
	if w.table != nil {
		b = w.table.rows[0].batch // a snapshot of the table
	}
	f := w.setup.filterWith(b.keys, defaultSeed)
	b.saved = true
	p.call("saves "+b.String(), func(ctx context.Context) error { return bloomsync.Save(ctx, p.rdb, name, f, w.setup.saveOptions()...) }, p.snapshotOf(b, nil))
}

func (p *process) replace() {
	w, seed := p.world, uint64(defaultSeed)
	if w.setup.reseeds && !w.calm && w.rand.IntN(2) == 0 {
		seed, w.reseeded = xxh3Seed+uint64(len(w.batches)%2), true
	}
	b := w.newBatch(pick(w.rand, leastKeys, int(w.setup.capacity)))
	f := w.setup.filterWith(b.keys, seed)
	p.call(fmt.Sprintf("replaces with %v, seed %x", b, seed), func(ctx context.Context) error {
		return bloomsync.Replace(ctx, p.rdb, name, f, w.setup.saveOptions()...)
	}, p.snapshotOf(b, w.newRemoval(replacing, b)))
}

func (p *process) rebuild() {
	w := p.world
	if w.setup.window != 0 {
		return
	}
	b := w.newBatch(pick(w.rand, leastKeys, int(w.setup.capacity)))
	scan, grace := between(w.rand, 1, pick(w.rand, time.Millisecond, 3*time.Second)), between(w.rand, 0, 500*time.Millisecond)
	report := p.snapshotOf(b, w.newRemoval(rebuilding, b))
	p.call("rebuilds from "+b.String(), func(ctx context.Context) error {
		return p.replica.Rebuild(ctx, func(_ context.Context, add func(string)) error {
			time.Sleep(scan)
			for _, key := range b.keys {
				add(key)
			}
			return nil
		}, bloomsync.Grace(grace))
	}, report)
}

func (p *process) remove() {
	r := p.world.newRemoval(deleting, nil)
	p.call("deletes", func(ctx context.Context) error { return bloomsync.Delete(ctx, p.rdb, name) }, func(took span, err error) { r.end(took.to, err) })
}

func (p *process) expire() {
	r := p.world.newRemoval(expiring, nil)
	r.ttl = between(p.world.rand, time.Millisecond, pick(p.world.rand, 50*time.Millisecond, 5*time.Second))
	p.call(fmt.Sprint("expires in ", r.ttl), func(ctx context.Context) error { return bloomsync.Expire(ctx, p.rdb, name, r.ttl) },
		func(took span, err error) { r.end(took.to, err) })
}

func (p *process) startMirroring() {
	p.call("starts mirroring", func(ctx context.Context) error { return bloomsync.StartMirroring(ctx, p.rdb, name) }, func(span, error) {})
}

func (p *process) close() {
	batches := slices.Clone(p.unflushed)
	p.closing, p.world.closedEarly = true, true
	p.call("closes", p.handle.Close, func(took span, err error) {
		if err == nil {
			p.acknowledge(batches, took.to)
			p.closed = took
		}
		p.stop()
	})
}

// anyReady picks a process of one of the roles that can take a call, or nil.
func (w *world) anyReady(roles []role) *process {
	ready := slices.DeleteFunc(w.alive(), func(p *process) bool {
		return p.handle == nil || p.closing || time.Until(p.frozenUntil) > 0 || roles != nil && !slices.Contains(roles, p.role)
	})
	if len(ready) == 0 {
		return nil
	}
	return pick(w.rand, ready...)
}
