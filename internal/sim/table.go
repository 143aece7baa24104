package sim

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/bloomsync/bloomsync"
)

// In a schedule with a table, the filter guards rows that processes insert, delete and scan.

// tableSetup is how the service is configured.
type tableSetup struct {
	grace     time.Duration // that some writers state; 0 if none does
	byHand    bool          // writers also Add, Flush and commit themselves; else a Rebuild may not wait at all
	blind     bool          // Redis refuses INFO
	whileDown bool
	auto      bloomsync.RebuildPolicy
}

func (w *world) drawTable() {
	w.setup.window, w.setup.reseeds, w.reseeded = 0, false, false
	w.table = &table{tableSetup: tableSetup{
		grace: pick(w.rand, 0, 0, 200*time.Millisecond, 3*time.Second), byHand: w.rand.IntN(2) == 0, blind: w.rand.IntN(8) == 0, whileDown: w.rand.IntN(6) == 0,
		auto: pick(w.rand, bloomsync.RebuildPolicy{}, bloomsync.RebuildPolicy{}, bloomsync.RebuildPolicy{Age: 40 * time.Second}, bloomsync.RebuildPolicy{Layers: 1}),
	}}
	w.log("%+v", w.table.tableSetup)
	w.master.refusesInfo = w.table.blind
	w.newRows(nil, pick(w.rand, leastKeys, int(w.setup.capacity))).committed = 0
}

type table struct {
	tableSetup
	rows               []*rows
	rebuilds           []span // that gave a grace period of 0, and succeeded
	scans, failedScans int    // scans counts those that nobody has called for
}

// rows is those of one transaction.
type rows struct {
	*batch
	writer             *process
	committed, deleted time.Duration
	returned           time.Duration // when the writer's call did
	pinned, unsent     bool          // Insert wrote them; and went ahead while Redis was down
}

func (w *world) newRows(writer *process, keys int) *rows {
	r := &rows{batch: w.newBatch(keys), writer: writer, committed: never, deleted: never, returned: never}
	w.table.rows = append(w.table.rows, r)
	return r
}

var tableSteps = []step{
	{"insert", 8, []role{shared}, (*process).insert},
	{"insert by hand", 4, writers, (*process).insertByHand},
	{"delete rows", 2, writers, (*process).deleteRows},
	{"get", 10, nil, func(p *process) { p.get(func(error) {}) }},
	{"rebuild from the table", 3, []role{shared}, (*process).rebuildFromTable},
	{"close", 1, nil, (*process).close},
}

var errDatabase = errors.New("the database has failed")

// source sees the rows that were committed when it began, which is the least that a scan may.
func (p *process) source(background bool) bloomsync.Source[string] {
	w, random := p.world, rand.New(rand.NewPCG(p.world.rand.Uint64(), 0))
	return func(ctx context.Context, add func(string)) error {
		w.mu.Lock()
		var keys []string
		for _, r := range w.table.rows {
			if r.committed != never && r.deleted == never {
				keys = append(keys, r.keys...)
			}
		}
		takes, fails := between(random, 1, pick(random, time.Millisecond, 3*time.Second)), !w.calm && random.IntN(6) == 0
		if w.log("  p%d scans %d rows", p.id, len(keys)); fails {
			w.note(" and fails")
			w.count("fault: failing scan")
			keys, w.table.failedScans = keys[:len(keys)/2], w.table.failedScans+1
		} else if background {
			w.table.scans++
		}
		w.mu.Unlock()
		select {
		case <-time.After(takes):
		case <-ctx.Done():
			return nil // as a careless source would
		}
		for _, key := range keys {
			add(key)
		}
		if fails {
			return errDatabase
		}
		return nil
	}
}

// startService starts a process of a schedule with a table. Only those with the source create the filter.
func (w *world) startService(r role, withSource bool) {
	p, s, t := w.newProcess(r), w.setup, w.table
	opts, remoteOpts := []bloomsync.OpenOption{bloomsync.Logger(slog.New(events{process: p}))}, []bloomsync.RemoteOption{}
	if t.grace != 0 && w.rand.IntN(3) > 0 {
		p.grace, opts, remoteOpts = t.grace, append(opts, bloomsync.Grace(t.grace)), append(remoteOpts, bloomsync.Grace(t.grace))
	}
	if w.rand.IntN(4) == 0 {
		opts = append(opts, bloomsync.AllowOffline())
	}
	if p.hasSource = withSource && r == shared; p.hasSource {
		if opts = append(opts, bloomsync.CreateIfMissing(s.capacity, s.rate), bloomsync.AutoRebuild(t.auto)); s.mirror {
			opts = append(opts, bloomsync.Mirror())
		}
	} else if r == readOnly {
		opts = append(opts, bloomsync.ReadOnly())
	}
	source := p.source(true)
	p.open(fmt.Sprintf("source %v, grace %v", p.hasSource, p.grace), func(ctx context.Context) (replica *bloomsync.Shared[string], asker *bloomsync.Remote[string], err error) {
		switch {
		case r == remote:
			asker, err = bloomsync.OpenRemote[string](ctx, p.rdb, name, remoteOpts...)
		case p.hasSource:
			replica, err = bloomsync.OpenFrom(ctx, p.rdb, name, source, opts...)
		default:
			replica, err = bloomsync.Open[string](ctx, p.rdb, name, opts...)
		}
		return replica, asker, err
	})
}

func (p *process) guard() *bloomsync.Guard[string, bool] {
	var opts []bloomsync.GuardOption
	if p.world.table.whileDown {
		opts = append(opts, bloomsync.CommitWhileDown())
	}
	return bloomsync.NewGuard(p.replica, func(context.Context, string) (bool, error) { return true, nil }, opts...)
}

// transaction returns the rows of a new one, and its commit, which rolls back if it would end after limit.
func (p *process) transaction(limit time.Duration) (*rows, func() error) {
	w := p.world
	r := w.newRows(p, pick(w.rand, leastKeys, leastKeys, 40, int(w.setup.capacity)))
	takes, fails := between(w.rand, 1, min(limit, pick(w.rand, 5*time.Millisecond, 2*time.Second, 20*time.Second))), w.rand.IntN(10) == 0
	return r, func() error {
		select {
		case <-time.After(takes):
		case <-p.ctx.Done():
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		if fails || p.dead || w.now()-r.began > limit {
			return errDatabase
		}
		r.committed = w.now()
		w.log("p%d commits %v", p.id, r)
		return nil
	}
}

func (p *process) insert() {
	r, commit := p.transaction(never)
	guard := p.guard()
	r.pinned, r.unsent = true, p.world.table.whileDown // until it is known
	p.call("inserts "+r.String(), func(ctx context.Context) error {
		return guard.InsertBatch(ctx, r.keys, func(context.Context) error { return commit() })
	}, func(took span, _ error) { r.returned, r.unsent = took.to, guard.Stats().Unsent > 0 })
}

func (p *process) insertByHand() {
	if !p.world.table.byHand {
		return
	}
	limit := p.grace
	if limit == 0 {
		limit = 40 * time.Second
	}
	r, commit := p.transaction(limit)
	p.call("adds, flushes and commits "+r.String(), func(ctx context.Context) error {
		if err := p.handle.AddBatch(ctx, r.keys); err != nil {
			return err
		}
		if err := p.handle.Flush(ctx); err != nil {
			return err
		}
		return commit()
	}, func(took span, _ error) { r.returned = took.to })
}

func (p *process) deleteRows() {
	w := p.world
	if r := pick(w.rand, w.table.rows...); r.committed != never && r.deleted == never {
		r.deleted = w.now()
		w.log("p%d deletes the rows %v", p.id, r)
	}
}

func (p *process) rebuildFromTable() {
	w, source := p.world, p.source(false)
	var opts []bloomsync.RebuildOption
	atOnce := !w.table.byHand && w.rand.IntN(4) > 0
	if atOnce {
		opts = append(opts, bloomsync.Grace(0))
	}
	if w.rand.IntN(4) == 0 {
		opts = append(opts, bloomsync.Mirror())
	}
	p.call(fmt.Sprint("rebuilds, at once: ", atOnce, ", options: ", len(opts)), func(ctx context.Context) error { return p.replica.Rebuild(ctx, source, opts...) }, func(took span, err error) {
		if err != nil {
			w.table.failedScans++
		} else if atOnce {
			w.table.rebuilds = append(w.table.rebuilds, took)
		}
	})
}

// get asks for all committed rows, with a "no" confirmed.
func (p *process) get(then func(error)) {
	w := p.world
	asked := slices.DeleteFunc(slices.Clone(w.table.rows), func(r *rows) bool { return r.committed == never })
	var keys []string
	for _, r := range asked {
		keys = append(keys, r.sample()...)
	}
	keys = append(keys, absentKeys[:leastKeys]...)
	found, onDeposed, newest := make([]bool, len(keys)), p.link.server == w.deposed, (len(asked)-1)*leastKeys
	p.call("gets", func(ctx context.Context) error {
		if p.role == remote {
			return p.remote.TestFreshBatch(ctx, keys, found)
		}
		_, errGet := p.guard().Get(ctx, keys[newest])
		err := p.replica.TestFreshBatch(ctx, keys, found)
		if err == nil && errors.Is(errGet, bloomsync.ErrAbsent) {
			found[newest] = false
		}
		return err
	}, func(took span, err error) {
		if !p.dead {
			w.judgeRows(p, asked, found, lookup{took, onDeposed}, err)
		}
		then(err)
	})
}
