package sim

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

// job is the calls of Once for one key. Each key is the first of a batch that is never acknowledged.
type job struct {
	*batch
	running   []*run
	succeeded int
	unstored  int // successes whose call has not yet returned nil
}

// run is one call of the work.
type run struct {
	process *process
	ctx     context.Context
}

var errWork = errors.New("the work has failed")

// once has up to three processes run one job, at about the same time or one after another.
func (p *process) once() {
	w := p.world
	j := &job{batch: w.newBatch(leastKeys)}
	p.runOnce(j)
	for range w.rand.IntN(4) {
		w.after(between(w.rand, 0, pick(w.rand, time.Millisecond, time.Second, 7*time.Second)), func() {
			if rival := w.anyReady(writers); rival != nil && !w.calm {
				rival.runOnce(j)
			}
		})
	}
}

func (p *process) runOnce(j *job) {
	w, key := p.world, j.keys[0]
	lasts, fails := between(w.rand, 1, pick(w.rand, time.Millisecond, time.Second, 7*time.Second)), w.rand.IntN(3) == 0
	var ran, worked, succeeded bool
	work := func(ctx context.Context) error {
		r := &run{p, ctx}
		w.locked(func() { worked = true; w.judgeStart(j, r) })
		timer := time.NewTimer(lasts)
		defer timer.Stop()
		err := error(nil)
		select {
		case <-timer.C:
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
		if fails {
			err = errWork
		}
		w.locked(func() {
			j.running = slices.DeleteFunc(j.running, func(other *run) bool { return other == r })
			if succeeded = err == nil && !p.dead; succeeded {
				j.succeeded++
				j.unstored++
			}
		})
		return err
	}
	p.call(fmt.Sprintf("runs %v once", j), func(ctx context.Context) (err error) {
		ran, err = p.handle.Once(ctx, key, work)
		return err
	}, func(_ span, err error) {
		switch {
		case errors.Is(err, errDied):
		case ran != worked || worked && !succeeded && err == nil:
			w.fail("Once misreports its work", "p%d: ran is %v, with error %v", p.id, ran, err)
		case succeeded && err == nil:
			j.unstored--
			w.count("once: done")
		case !ran && err == nil && j.succeeded == 0 && w.setup.rate < 1e-6:
			w.fail("Once skips work that was never done", "p%d skips %v", p.id, j)
		case !ran && err == nil:
			w.count("once: skipped")
		}
	})
}

func (w *world) locked(do func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	do()
}

// judgeStart holds a run to the promise of one at a time, and none after a success.
func (w *world) judgeStart(j *job, r *run) {
	// A lease runs on Redis's clock, and can be evicted.
	lost := w.lostSince(j.began) || len(w.evictions) > 0 && w.evictions[len(w.evictions)-1] >= j.began || w.clockAhead || w.clockBehind
	rival := slices.IndexFunc(j.running, func(other *run) bool { return !other.process.dead && other.ctx.Err() == nil })
	switch {
	case lost || r.process.dead || r.ctx.Err() != nil:
	case rival >= 0:
		w.fail("Once runs twice at a time", "p%d starts %v beside p%d", r.process.id, j, j.running[rival].process.id)
	case j.succeeded > j.unstored && !w.mayBeRemoved(j.batch):
		w.fail("Once repeats work that was stored", "p%d starts %v", r.process.id, j)
	case j.succeeded > 0 && !w.mayBeRemoved(j.batch) && !w.disturbed && !w.closedEarly && len(w.evictions) == 0 && len(w.losses) == 0:
		w.fail("Once repeats work with no fault", "p%d starts %v", r.process.id, j)
	}
	j.running = append(j.running, r)
}
