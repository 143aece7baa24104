package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"

	"github.com/bloomsync/bloomsync"
)

// kind is one of the two kinds of key, with the way that lines become keys.
type kind[K bloomsync.Key] struct {
	integers bool
	parse    func(b *block, reuse []K) ([]K, error)
}

var (
	textKeys    = kind[[]byte]{false, func(b *block, _ [][]byte) ([][]byte, error) { return b.keys, nil }}
	integerKeys = kind[uint64]{true, parseIntegers}
)

func parseIntegers(b *block, keys []uint64) ([]uint64, error) {
	keys = keys[:0]
	for i, line := range b.keys {
		n, err := strconv.ParseUint(string(line), 10, 64)
		if err != nil {
			signed, err := strconv.ParseInt(string(line), 10, 64)
			if err != nil {
				return nil, fmt.Errorf("%s: %.40q is not a 64-bit decimal integer", b.where(b.lines[i]), line)
			}
			n = uint64(signed)
		}
		keys = append(keys, n)
	}
	return keys, nil
}

// filter takes lines, whatever its kind of key and wherever it is.
type filter interface {
	add(context.Context, *block) error
	// test and addIfNew return answers that last until the next call.
	test(context.Context, *block) ([]bool, error)
	addIfNew(context.Context, *block) ([]bool, error)
	stats() bloomsync.Stats
	holds() holds
	// finish makes the changes last.
	finish(context.Context) error
}

// batch holds a block's keys and answers.
type batch[K bloomsync.Key] struct {
	kind    kind[K]
	keys    []K
	answers []bool
	guard   rateGuard
}

func (c *batch[K]) take(b *block) (err error) {
	c.keys, err = c.kind.parse(b, c.keys)
	c.answers = slices.Grow(c.answers[:0], len(c.keys))[:len(c.keys)]
	return err
}

// local is a filter in memory.
type local[K bloomsync.Key] struct {
	batch[K]
	*bloomsync.Filter[K]
	save    func(context.Context) error // nil to keep nothing
	inBlock *bloomsync.Filter[K]        // for findNew
}

func (f *local[K]) add(_ context.Context, b *block) error {
	err := f.take(b)
	f.AddBatch(f.keys)
	return err
}

func (f *local[K]) test(_ context.Context, b *block) ([]bool, error) {
	err := f.take(b)
	f.TestBatch(f.keys, f.answers)
	return f.answers, err
}

func (f *local[K]) addIfNew(_ context.Context, b *block) ([]bool, error) {
	if err := f.take(b); err != nil {
		return nil, err
	}
	return f.answers, f.guard.addInChunks(f.Stats, f.answers, func(from, to int) error {
		f.AddIfNewBatch(f.keys[from:to], f.answers[from:to])
		return nil
	})
}

func (f *local[K]) findNew(b *block) (isNew []bool, err error) {
	if err := f.guard.checkRate(f.Stats); err != nil {
		return nil, err
	}
	present, err := f.test(context.Background(), b)
	if err == nil && f.inBlock == nil {
		f.inBlock, err = bloomsync.New[K](blockBytes/32, max(1e-18, f.Stats().TargetRate/1000), bloomsync.XXH3())
	}
	if err != nil {
		return nil, err
	}
	f.inBlock.Reset()
	isNew = make([]bool, len(present))
	f.inBlock.AddIfNewBatch(f.keys, isNew)
	for i := range isNew {
		isNew[i] = isNew[i] && !present[i]
	}
	return isNew, nil
}

// keep adds present keys again only to restart their window: in a filter that has grown they would take room twice.
func (f *local[K]) keep(from, to int) {
	f.AddIfNewBatch(f.keys[from:to], f.answers)
	f.guard.countAdded(f.answers[:to-from])
}

func (f *local[K]) holds() holds { return holds{f.kind.integers, f.Stats().LowerCase} }

func (f *local[K]) stats() bloomsync.Stats { return f.Stats() }

func (f *local[K]) finish(ctx context.Context) error {
	if f.save == nil {
		return nil
	}
	return f.save(ctx)
}

// live is a replica of a filter in Redis.
type live[K bloomsync.Key] struct {
	batch[K]
	*bloomsync.Shared[K]
}

func (f *live[K]) add(ctx context.Context, b *block) error {
	if err := f.take(b); err != nil {
		return err
	}
	// Add would wait for ever on a full backlog; Flush gives up on a dead server.
	if f.Status().Backlog > 500_000 {
		if err := f.Flush(ctx); err != nil {
			return err
		}
	}
	return f.AddBatch(ctx, f.keys)
}

func (f *live[K]) test(ctx context.Context, b *block) ([]bool, error) {
	if err := f.take(b); err != nil {
		return nil, err
	}
	if f.TestBatch(f.keys, f.answers) == nil {
		return f.answers, nil
	}
	if err := f.Sync(ctx); err != nil {
		return nil, err
	}
	return f.answers, f.TestBatch(f.keys, f.answers)
}

func (f *live[K]) addIfNew(ctx context.Context, b *block) ([]bool, error) {
	if err := f.take(b); err != nil {
		return nil, err
	}
	return f.answers, f.guard.addInChunks(f.Stats, f.answers, func(from, to int) error {
		return f.AddIfNewBatch(ctx, f.keys[from:to], f.answers[from:to])
	})
}

func (f *live[K]) holds() holds { return holds{f.kind.integers, f.Stats().LowerCase} }

func (f *live[K]) stats() bloomsync.Stats { return f.Stats() }

func (f *live[K]) finish(ctx context.Context) error { return errors.Join(f.Flush(ctx), f.Close(ctx)) }

// distant is a filter in Redis that is asked and not loaded.
type distant[K bloomsync.Key] struct {
	batch[K]
	*bloomsync.Remote[K]
	opened bloomsync.Stats
}

func (f *distant[K]) add(ctx context.Context, b *block) error {
	if err := f.take(b); err != nil {
		return err
	}
	return f.AddBatch(ctx, f.keys)
}

func (f *distant[K]) test(ctx context.Context, b *block) ([]bool, error) {
	if err := f.take(b); err != nil {
		return nil, err
	}
	return f.answers, f.TestBatch(ctx, f.keys, f.answers)
}

func (*distant[K]) addIfNew(context.Context, *block) ([]bool, error) {
	return nil, errors.ErrUnsupported
}
func (f *distant[K]) holds() holds                     { return holds{f.kind.integers, f.opened.LowerCase} }
func (f *distant[K]) stats() bloomsync.Stats           { return f.opened }
func (f *distant[K]) finish(ctx context.Context) error { return f.Close(ctx) }

// access is what a command will do with a filter.
type access struct {
	write  bool
	few    bool    // keys, so that loading a filter from Redis would not pay
	create *sizing // nil if the filter must exist
}

// open opens the filter at p, whichever kind of key it holds, and has form read keys of that kind.
func open(ctx context.Context, p place, form *format, a access) (f filter, err error) {
	if a.write && p.path != "" {
		if err := lockFile(ctx, p.path); err != nil {
			return nil, err
		}
	}
	if form.integers {
		f, err = openAs(ctx, p, a, integerKeys)
		err = p.explain(err)
	} else {
		f, err = eitherKind(p, func() (filter, error) { return openAs(ctx, p, a, textKeys) }, func() (filter, error) { return openAs(ctx, p, a, integerKeys) })
	}
	if err != nil {
		return nil, err
	}
	return f, p.explain(form.adopt(f.holds()))
}

// eitherKind tries text and then integers. The wrong one fails before any bits are read.
func eitherKind[T any](p place, asText, asIntegers func() (T, error)) (T, error) {
	result, err := asText()
	if errors.Is(err, bloomsync.ErrMismatch) {
		result, err = asIntegers()
	}
	return result, p.explain(err)
}

func openAs[K bloomsync.Key](ctx context.Context, p place, a access, k kind[K]) (filter, error) {
	if p.rdb != nil && a.few {
		remote, err := bloomsync.OpenRemote[K](ctx, p.rdb, p.name, bloomsync.AllowUnmirrored())
		if err != nil {
			return nil, p.explainMissing(ctx, err)
		}
		stats, err := remote.Stats(ctx)
		return &distant[K]{batch[K]{kind: k}, remote, stats}, err
	}
	if p.rdb != nil {
		if err := p.checkMemory(ctx); err != nil {
			return nil, err
		}
		bar := newBar(ctx, "loading "+p.name, -1)
		defer bar.close()
		opts := []bloomsync.OpenOption{bloomsync.Progress(bar.report)}
		if !a.write {
			opts = append(opts, bloomsync.ReadOnly())
		}
		// Not CreateIfMissing at once: a filter that exists keeps its own window.
		shared, err := bloomsync.Open[K](ctx, p.rdb, p.name, opts...)
		err = p.explainMissing(ctx, err)
		if s := a.create; s != nil && errors.Is(err, bloomsync.ErrNotFound) {
			if err := s.checkMemory(); err != nil {
				return nil, err
			}
			create := bloomsync.CreateIfMissing(uint64(s.capacity), float64(s.rate), s.options()...)
			shared, err = bloomsync.Open[K](ctx, p.rdb, p.name, append(opts, create)...)
			if errors.Is(err, bloomsync.ErrMismatch) { // another process has just created it with other settings
				shared, err = bloomsync.Open[K](ctx, p.rdb, p.name, opts...)
			}
		}
		return &live[K]{batch[K]{kind: k}, shared}, err
	}
	f, err := &local[K]{kind: k}, fs.ErrNotExist
	if p.path != "" {
		f.Filter, err = readFile[K](ctx, p.path)
	}
	if a.create != nil && errors.Is(err, fs.ErrNotExist) {
		f.Filter, err = newFilter[K](*a.create)
	}
	if a.write && p.path != "" {
		f.save = func(ctx context.Context) error { return writeFile(ctx, p.path, f.Filter) }
	}
	return f, err
}

// warnIfOverfull tells the user when a filter no longer keeps its rate.
func warnIfOverfull(label string, s bloomsync.Stats) {
	if s.Full || s.FalsePositiveRate > 1.2*s.TargetRate {
		say("warning: %s is overfull: its false positive rate is %s, not %s", label, showRate(s.FalsePositiveRate), showRate(s.TargetRate))
	}
}
