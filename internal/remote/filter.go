// Package remote uses a filter in Redis with no copy of its bits. It appends to
// the log like any writer, and answers a lookup from the key's lines in the
// shards and a cache of the log's tail.
package remote

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/retry"
	"github.com/bloomsync/bloomsync/internal/store"
	"github.com/bloomsync/bloomsync/internal/transact"
)

// Config is a Filter's settings.
type Config struct {
	Create   *protocol.Creation // nil to never create the filter
	Integers bool
	Grace    protocol.Grace
	Replicas int // of Redis, that a write waits for
}

// Filter is safe for concurrent use.
type Filter struct {
	store    *store.Filter
	wish     protocol.Wish
	grace    protocol.Grace
	replicas int

	view         atomic.Pointer[view]
	tail         atomic.Pointer[tail]
	journal      journal
	checkpointer checkpointer

	tests, adds, claims coalescer
}

// view is the last Meta read, and what is known of its top layer's fill. It is immutable.
type view struct {
	protocol.Meta
	clock protocol.Clock

	// The top layer's shards had shardKeys, and the log through Written = countedAt.
	shardKeys float64
	countedAt int64
	isCounted bool
}

func (v *view) now() protocol.Moment { return v.clock.At(time.Now()) }

// Open reads the meta hash, after creating the filter if config says so.
func Open(ctx context.Context, f *store.Filter, config Config) (*Filter, error) {
	wish := protocol.Wish{Create: config.Create, Integers: config.Integers}
	m, reading, err := f.Read(ctx)
	if err == nil && m.Vacant() && wish.Create != nil {
		if _, err = transact.Apply(ctx, f, protocol.Create(*wish.Create), transact.Options{}); err == nil {
			m, reading, err = f.Read(ctx)
		}
	}
	if err == nil && m.Exists() {
		err = m.Grants(wish)
	}
	if err != nil {
		return nil, err
	}
	wish.Create, wish.LowerCase = nil, new(m.Spec.LowerCase())
	r := &Filter{store: f, wish: wish, grace: config.Grace.OfWriter(), replicas: config.Replicas}
	r.checkpointer.run, r.journal.resendLock = r.saveLog, make(chan struct{}, 1)
	r.view.Store(&view{})
	r.tail.Store(newTail(m))
	_, err = r.updateView(m, reading)
	return r, f.CallForRepair(ctx, err)
}

// LowerCase reports whether the filter ignores case, which cannot change under an open handle.
func (r *Filter) LowerCase() bool { return *r.wish.LowerCase }

// updateView checks m and makes it the view.
func (r *Filter) updateView(m protocol.Meta, reading protocol.Reading) (*view, error) {
	if !m.Exists() {
		return nil, m.Check()
	}
	if err := m.Grants(r.wish); err != nil {
		return nil, err
	}
	next := *r.view.Load()
	next.isCounted = next.isCounted && hasSameTop(&next.Meta, &m) && next.countedAt <= m.Written
	m.Server = m.Server.Later(next.Server)
	next.Meta = m
	next.clock.Note(reading)
	next.clock.See(m.Head.Stamp, time.Now())
	r.view.Store(&next)
	return &next, nil
}

// hasSameTop reports whether a count of a's top layer holds for b's. Checkpoints can
// be so frequent that a distant writer would never complete a count between two.
func hasSameTop(a, b *protocol.Meta) bool { return differOnlyByCheckpoints(a.Top(), b.Top()) }

// maxReadingAge is how old Redis's time and identity may be before an exchange reads them again.
const maxReadingAge = time.Second

// exchange sends a request, and updates the view from its reply.
func (r *Filter) exchange(ctx context.Context, request protocol.Request, lookups ...*store.Lookup) (protocol.Reply, *view, error) {
	v, now := r.view.Load(), time.Now()
	request.Known.Server = v.Server
	request.Time = v.clock.Due(&v.State, now, maxReadingAge)
	isWriter := request.Append != nil || !r.journal.isEmpty()
	request.Identify = request.Identify || v.Server.Due(v.Scans, now, maxReadingAge) || isWriter && v.Server.IsOlderThan(maxReadingAge, now)
	reply, err := r.store.Exchange(ctx, &request, store.Extras{Lookups: lookups})
	if err != nil {
		return reply, nil, err
	}
	v, err = r.updateView(reply.Meta, reply.Reading)
	return reply, v, err
}

func (r *Filter) refreshView(ctx context.Context) (*view, error) {
	_, v, err := r.exchange(ctx, protocol.Request{Known: r.view.Load().Meta})
	return v, err
}

// Stats estimates the filter's contents from a sample of its shards, and its log.
func (r *Filter) Stats(ctx context.Context) (layer.Stats, error) {
	s, err := transact.ReadSnapshot(ctx, r.store, r.view.Load().clock, false)
	if err == nil {
		err = s.Grants(r.wish)
	}
	if err != nil {
		return layer.Stats{}, err
	}
	return s.Stats(ctx, r.store)
}

// closeCheckTimeout is how long Close waits for a failover to end.
const closeCheckTimeout = 2 * time.Second

// Close sends again the keys that a failover may have lost, and finishes the checkpoint that is due.
func (r *Filter) Close(ctx context.Context) error {
	// ctx may have ended on a signal, and the caller still expects its keys to be stored.
	err := r.resendAtClose(context.WithoutCancel(ctx))
	return errors.Join(err, r.checkpointer.close(ctx, r.view.Load()))
}

func (r *Filter) resendAtClose(ctx context.Context) error {
	if r.journal.isEmpty() {
		return nil
	}
	defer r.journal.clear()
	checkCtx, cancelCheck := context.WithTimeout(ctx, closeCheckTimeout)
	defer cancelCheck()
	isTransient := func(err error) bool { return fault.IsAny(err, fault.ErrTryAgain, context.DeadlineExceeded) }
	err := retry.Run(checkCtx, retry.NoTimeout, isTransient, func() error {
		_, _, err := r.exchange(checkCtx, protocol.Request{Known: r.view.Load().Meta, Identify: true})
		return err
	})
	if isTransient(err) {
		return fault.Stale(fmt.Errorf("closed before Redis confirmed that no failover has lost the recent keys: %w", err))
	} else if err != nil {
		return nil //nolint:nilerr // the filter is gone or the client is closed, so nothing can be sent
	}
	resendCtx, cancelResend := context.WithTimeout(ctx, protocol.NoProgressTimeout)
	defer cancelResend()
	return r.resendLostKeys(resendCtx)
}
