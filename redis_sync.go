package bloomsync

import (
	"cmp"
	"context"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/store"
	"github.com/bloomsync/bloomsync/internal/transact"
)

// Save merges f into the filter called name, which it creates if need be.
// Racing Saves take turns, and open replicas get the keys. The stored filter
// must have been made as f was, or the error is [ErrMismatch].
//
// It merges as [Filter.Union] does: past twice the rate the error is [ErrTooLarge],
// and no key is saved. After any other error the stored filter still has all
// its old keys, and perhaps some of f's.
func Save[K Key](ctx context.Context, rdb redis.UniversalClient, name string, f *Filter[K], opts ...SaveOption) error {
	return write(ctx, rdb, name, f, opts, transact.Save)
}

// Replace makes f the filter called name, whatever was there. Readers see all
// of the old filter or all of the new; Redis holds both meanwhile. A filter that
// [OpenFrom] has opened then fails open until its source is scanned for keys that f lacks.
func Replace[K Key](ctx context.Context, rdb redis.UniversalClient, name string, f *Filter[K], opts ...SaveOption) error {
	return write(ctx, rdb, name, f, opts, func(ctx context.Context, stored *store.Filter, list *layer.List, s protocol.Settings, o transact.Options) error {
		_, err := transact.Apply(ctx, stored, protocol.Replace(list, s), o)
		return err
	})
}

func write[K Key](ctx context.Context, rdb redis.UniversalClient, name string, f *Filter[K], opts []SaveOption, upload func(context.Context, *store.Filter, *layer.List, protocol.Settings, transact.Options) error) error {
	s := settingsOf(opts, SaveOption.applySave)
	stored, err := bind(rdb, name, s)
	list, errFilter := f.layers()
	if err = cmp.Or(err, errFilter); err != nil {
		return err
	}
	err = upload(ctx, stored, list, protocol.Settings{TTL: s.ttl, Mirror: s.mirror}, transact.Options{Progress: pipe.NewProgress(s.progress)})
	return stored.CallForRepair(ctx, err)
}

func bind(rdb redis.UniversalClient, name string, s settings) (*store.Filter, error) {
	stored, err := store.Bind(rdb, name)
	return stored, cmp.Or(err, pipe.CheckTTL(s.ttl), s.checkGrace())
}

// bindForOpening also returns what the filter must be like.
func bindForOpening[K Key](rdb redis.UniversalClient, name string, s settings) (*store.Filter, protocol.Wish, error) {
	stored, err := bind(rdb, name, s)
	if err == nil && s.replicas < 0 {
		err = fault.New(ErrInvalid, "WaitForReplicas(%d): the count must not be negative", s.replicas)
	}
	wish := protocol.Wish{Integers: probe.TypeFor[K]().Integer(), Mirror: s.mirror}
	if err == nil && s.create != nil {
		wish.Create = &protocol.Creation{TTL: s.ttl, Mirror: s.mirror}
		wish.Create.Spec, err = forKeys[K](*s.create).ForRate()
	}
	return stored, wish, err
}

// Load copies the filter called name, with every key saved or flushed before
// the call. Missing or damaged data is an error, never an emptier filter.
func Load[K Key](ctx context.Context, rdb redis.UniversalClient, name string, opts ...LoadOption) (*Filter[K], error) {
	stored, err := store.Bind(rdb, name)
	if err != nil {
		return nil, err
	}
	progress := pipe.NewProgress(settingsOf(opts, LoadOption.applyLoad).progress)
	return filterOf[K](transact.Load(ctx, stored, probe.TypeFor[K]().Integer(), progress))
}

// Delete removes the filter called name, if there is one. It leaves one small
// key for 24 hours, by which replicas tell a deletion from a loss to repair.
func Delete(ctx context.Context, rdb redis.UniversalClient, name string) error {
	return end(ctx, rdb, name, settings{}, protocol.Delete, (*store.Filter).EndAudits, (*store.Filter).DropPins)
}

// Expire sets the deadline of the filter called name to ttl from now. A ttl of
// 0 removes the deadline. One that is brought forward leaves a small key for 24
// hours after it, as Delete does.
func Expire(ctx context.Context, rdb redis.UniversalClient, name string, ttl time.Duration) error {
	return end(ctx, rdb, name, settings{ttl: ttl}, protocol.Expire(ttl), (*store.Filter).EndAudits)
}

// StartMirroring makes the filter called name a mirrored one; see [Mirror]. Its writers keep running.
func StartMirroring(ctx context.Context, rdb redis.UniversalClient, name string) error {
	stored, err := store.Bind(rdb, name)
	if err != nil {
		return err
	}
	return stored.CallForRepair(ctx, transact.StartMirroring(ctx, stored, protocol.Clock{}))
}

// end commits an edit that ends the filter, now or later, and then clears up.
func end(ctx context.Context, rdb redis.UniversalClient, name string, s settings, edit protocol.Edit, clearUp ...func(*store.Filter, context.Context) error) error {
	stored, err := bind(rdb, name, s)
	if err == nil {
		_, err = transact.Apply(ctx, stored, edit, transact.Options{})
	}
	for i := 0; i < len(clearUp) && err == nil; i++ {
		err = clearUp[i](stored, ctx)
	}
	return err
}
