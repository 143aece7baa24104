package bloomsync

import (
	"context"
	"iter"
	"time"
	"unsafe"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/replica"
)

// Source scans your table, or other store of the keys, and calls add for each. add is
// safe for concurrent use until Source returns, and keeps no reference to its
// key. A Source that has not seen every key must return an error, and one whose
// context has ended must return.
type Source[K Key] func(ctx context.Context, add func(K)) error

// SourceOf makes a Source of an iterator, which scan must make anew for each
// scan. The first error that it yields fails the scan, as does the end of its context.
func SourceOf[K Key](scan func(context.Context) iter.Seq2[K, error]) Source[K] {
	if scan == nil {
		return nil
	}
	return func(ctx context.Context, add func(K)) error {
		keys, ended := scan(ctx), ctx.Done()
		if keys == nil {
			return fault.New(ErrInvalid, "the source's iterator is nil")
		}
		for key, err := range keys {
			if err != nil {
				return err
			}
			select {
			case <-ended:
				return context.Cause(ctx)
			default:
				add(key)
			}
		}
		return context.Cause(ctx)
	}
}

var errNoSource = fault.New(ErrInvalid, "the source is nil")

func (src Source[K]) untyped() replica.Source {
	keys := probe.TypeFor[K]()
	return func(ctx context.Context, into *replica.Collector) error {
		return src(ctx, func(key K) { into.Add(keys, unsafe.Pointer(&key)) })
	}
}

// OpenFrom is Open for a filter that stands for a table. src is the
// authority: the filter says "no" to nobody until src has been scanned, at first
// and again whenever Redis may have lost writes, as in a restart or a failover.
// OpenFrom waits for such a scan, which begins after the [Grace] period; later
// ones run in the background until Close, and call src with a context of their own.
//
// One process scans and the others wait. If it fails another takes over, and if
// it dies, within 10 s. A start against an unchanged Redis does not scan, unless
// Redis cannot show that it is unchanged; see [Status].Blind. A filter with a higher rate than
// [CreateIfMissing] asks for is rebuilt first. A scan with far fewer keys than the last is [ErrShrunk].
// With [ReadOnly] it never scans, and only waits while the filter is incomplete.
func OpenFrom[K Key](ctx context.Context, rdb redis.UniversalClient, name string, src Source[K], opts ...OpenOption) (*Shared[K], error) {
	if src == nil {
		return nil, errNoSource
	}
	stored, config, err := replicaConfig[K](rdb, name, src.untyped(), settingsOf(opts, OpenOption.applyOpen))
	if err != nil {
		return nil, err
	}
	if config.Create != nil {
		if config.Create.Incomplete = true; config.Create.Spec.Window != 0 {
			return nil, protocol.ErrWindowed
		}
	}
	return sharedOf[K](replica.OpenFrom(ctx, stored, config))
}

// Rebuild replaces the filter's keys with those of src, those that any process
// adds meanwhile, and the recent ones that [Grace] describes. That drops deleted
// keys and folds grown layers into one. Everyone goes on reading and adding, and
// no kept key ever tests false. After an error the filter has all the keys that it
// should. A rebuild that meets another scan is [ErrBusy], and one that is cut short
// [ErrInterrupted].
//
// It first waits for the grace period. Until it ends, Redis and each replica
// hold both filters, and this process a third.
func (s *Shared[K]) Rebuild(ctx context.Context, src Source[K], opts ...RebuildOption) error {
	o := settingsOf(opts, RebuildOption.applyRebuild)
	if src == nil {
		return errNoSource
	} else if err := o.checkGrace(); err != nil {
		return err
	}
	return s.replica.Rebuild(ctx, replica.Rebuild{
		Source: src.untyped(), Grace: o.grace, Progress: o.progress, Resize: protocol.Resize{Capacity: o.capacity, Rate: o.rate, Rehash: o.rehash}, Mirror: o.mirror, AllowShrink: o.allowShrink,
	})
}

func (s settings) checkGrace() error {
	if s.grace.Period < 0 || s.grace.Period > protocol.LongestGrace {
		return fault.New(ErrInvalid, "the grace period must be from 0 to 24 hours, not %v", s.grace.Period)
	}
	return nil
}

// Scan describes the last scan of a filter's source, by any process: a first
// fill, a rebuild, or one after a possible loss. The zero Scan is none.
type Scan struct {
	Ended time.Time
	Took  time.Duration
	// Keys is the number that the source gave, if the scan succeeded.
	Keys uint64
	// Failures is 0 if it succeeded, and else the number of failures in a row. The
	// error is not stored: it is in the [Status] of the process that scanned.
	Failures int
}

func lastScan(s protocol.Scans) Scan {
	if s.Last.Ended == 0 {
		return Scan{}
	}
	if s.Failures > 0 {
		s.Last.Keys = 0
	}
	return Scan{s.Last.Ended.Time(), s.Last.Took, s.Last.Keys, s.Failures}
}
