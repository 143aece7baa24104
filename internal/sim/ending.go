package sim

import (
	"cmp"
	"context"
	"math"
	"runtime"
	"slices"
	"time"

	"github.com/bloomsync/bloomsync"
)

// recovery is how soon after the last fault everything must be whole: the
// library's 15 s, after the longest freeze and the latest command.
const recovery = 15*time.Second + 12*time.Second

// checkRecovery waits without a call that could help, and then holds everyone to the history.
func (w *world) checkRecovery() {
	w.pass(recovery)
	w.runUntil(time.Minute, w.idle)
	w.recovered, w.recoveredAt = true, w.now()
	operator := w.newProcess(remote)
	err := w.checkEveryone(operator)
	if err != nil && w.excuse(err) {
		// An error is no way to pass: once a person has stepped in, all must work.
		w.count("ending: a person replaces the filter")
		operator.replace()
		w.runUntil(time.Minute, w.idle)
		w.pass(3 * time.Second)
		err = w.checkEveryone(operator)
	}
	if err != nil {
		w.fail("an error outlasts the faults", "%v", err)
		return
	}
	for _, p := range w.alive() {
		if p.handle == nil || p.role == readOnly {
			continue
		}
		p.add(true)
		b := w.batches[len(w.batches)-1]
		if w.runUntil(time.Minute, func() bool { return b.acked != never }); b.acked == never && !w.reseeded && !w.any(expiring) {
			w.fail("writes do not work again", "p%d cannot flush", p.id)
		}
	}
	w.pass(time.Millisecond)
	if err := w.checkEveryone(operator); err != nil && !w.excuse(err) {
		w.fail("an error outlasts the faults", "%v", err)
	}
}

// checkEveryone has each process look and the operator load, and returns the first error.
func (w *world) checkEveryone(operator *process) (first error) {
	operator.load(func(f *bloomsync.Filter[string], err error) {
		if first = err; err == nil {
			w.checkRate(f)
		}
	})
	w.runUntil(time.Minute, w.idle)
	for _, p := range w.alive() {
		if p.handle != nil {
			p.lookThen(func(err error) { first = cmp.Or(first, err) })
			w.runUntil(time.Minute, w.idle)
		}
	}
	return first
}

func (w *world) checkRate(f *bloomsync.Filter[string]) {
	allowed := w.setup.rate
	lost := len(w.losses) > 0 || w.table != nil && len(w.evictions) > 0 // with a source, damage can start the filter over
	if lost {
		allowed *= 2 // lost layers are put back beside those that have taken their place
	}
	if w.setup.inPlace && lost {
		return // a lost tail is a small part of a large layer, but not of these
	}
	if slices.ContainsFunc(w.evictions, func(t time.Duration) bool { return w.duringSplit(span{t - mostLate, t}) }) {
		return // a shard that is put back from one master's layer joins the other's
	}
	found := make([]bool, len(absentKeys))
	f.TestBatch(absentKeys, found)
	positives, expected := 0.0, allowed*float64(len(found))
	for _, positive := range found {
		if positive {
			positives++
		}
	}
	if positives > expected+5*math.Sqrt(expected)+3 {
		w.fail("the rate does not hold", "%v of %d absent keys are present; %+v", positives, len(found), f.Stats())
	}
}

// checkNothingIsLeft closes everyone, deletes the filter, and waits out its tombstone.
func (w *world) checkNothingIsLeft(goroutines int) {
	for _, p := range w.alive() {
		if p.handle == nil {
			p.stop()
			continue
		}
		p.close()
		w.runUntil(time.Minute, w.idle)
	}
	w.pass(2 * mostLate)
	w.master.clockError = 3 * time.Hour // past every upload's lease, even one that a wrong clock has given
	last := w.newProcess(remote)
	last.call("deletes", func(ctx context.Context) error { return bloomsync.Delete(ctx, last.rdb, name) }, func(span, error) { last.stop() })
	w.runUntil(time.Minute, w.idle)
	w.master.clockError += 30 * time.Hour
	w.master.tick()
	// Shards are found through their list. If that is lost, or expires, while nobody who knows them is left, they stay.
	unlisted := len(w.evictions) > 0 || len(w.losses) > 0 && (w.disturbed || w.closedEarly) || w.any(expiring) && (len(w.losses) > 0 || w.disturbed || w.closedEarly)
	// So does a shard that a late command writes after the sweep.
	if left := slices.DeleteFunc(w.master.keys(), func(key string) bool { return w.swept[key] }); len(left) > 0 && !unlisted {
		w.fail("keys are left in Redis", "%q", left)
	}
	for _, s := range w.servers {
		s.data.Close()
	}
	if w.pass(time.Second); runtime.NumGoroutine() > goroutines {
		stacks := make([]byte, 1<<16)
		w.fail("goroutines are left", "%s", stacks[:runtime.Stack(stacks, true)])
	}
}
