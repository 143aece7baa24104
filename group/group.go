// Package group keeps millions of small Bloom filters in Redis, one for each
// member of a group: "has this user already seen this item?"
//
// A member's filter is one Redis string. There is no log, no goroutine and no
// handle to close. A member without a key is an empty one, so a member that
// Redis evicts has seen nothing. Errors match those of package bloomsync.
package group

import (
	"bytes"
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/file"
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/probe"
)

//go:embed add.lua
var addSource string

var addScript = pipe.Script(pipe.BitFunctions, addSource)

const (
	// keysPerScript keeps each command to a few milliseconds.
	keysPerScript = 200
	keysPerTrip   = 50 * keysPerScript
)

// Group is a family of filters. It is safe for concurrent use.
type Group[K bloomsync.Key] struct {
	client pipe.Client
	prefix string
	keys   probe.KeyType
	spec   layer.Spec
	plan   plan
	ttl    time.Duration
}

// Option is an option of [New].
type Option struct{ ttl time.Duration }

// TTL makes a member expire d after the last Add or AddIfNew for it.
func TTL(d time.Duration) Option { return Option{d} }

// New returns the group called name, without touching Redis. A member starts
// with room for capacity keys at rate, and grows to at most 8 MiB, keeping the
// rate. Members that exist keep the sizes they were created with.
func New[K bloomsync.Key](rdb redis.UniversalClient, name string, capacity uint64, rate float64, opts ...Option) (*Group[K], error) {
	g := &Group[K]{keys: probe.TypeFor[K]()}
	for _, o := range opts {
		g.ttl = o.ttl
	}
	client, errClient := pipe.Check(rdb)
	escaped, errName := pipe.EscapeName(name)
	spec, errSize := layer.Request{Integers: g.keys.Integer(), Seed: layer.DefaultSeed, Capacity: capacity, Rate: rate, MaxBytes: maxMemberBytes}.ForRate()
	if err := cmp.Or(errClient, pipe.CheckTTL(g.ttl), errName, errSize); err != nil {
		return nil, err
	}
	spec.MaxBytes = 0 // a fetched Filter is not held to it
	g.client, g.prefix, g.spec, g.plan = client, pipe.KeyPrefix+escaped+"/", spec, planFrom(spec, []layer.Shape{spec.FirstShape(time.Time{})})
	return g, nil
}

func (g *Group[K]) key(member string) (string, error) {
	escaped, err := pipe.EscapeName(member)
	return g.prefix + escaped, err
}

func wrongType(key string) error {
	return fault.WrongType("key %s is not a string", key)
}

// get returns a member with no layers if the key is missing.
func (g *Group[K]) get(ctx context.Context, key string) (member, error) {
	var cmd *redis.StringCmd
	err := g.client.Read(ctx, func(b *pipe.Batch) { cmd = b.Get(ctx, key) })
	if err != nil {
		return member{}, err
	}
	value, err := cmd.Bytes()
	if errors.Is(err, redis.Nil) {
		return member{spec: g.spec}, nil
	} else if err != nil {
		return member{}, wrongType(key)
	}
	m, err := decode(value, g.keys.Integer())
	if err != nil {
		return m, fmt.Errorf("key %s: %w", key, err)
	}
	return m, nil
}

func (g *Group[K]) fetch(ctx context.Context, member string) (*layer.List, error) {
	key, err := g.key(member)
	if err != nil {
		return nil, err
	}
	m, err := g.get(ctx, key)
	if err != nil {
		return nil, err
	}
	return m.list()
}

// Test reports whether key may have been added for member. With an error it returns true.
func (g *Group[K]) Test(ctx context.Context, member string, key K) (bool, error) {
	var found [1]bool
	err := g.TestBatch(ctx, member, []K{key}, found[:])
	return found[0], err
}

// TestBatch sets found[i] to Test(keys[i]), with one GET of the member's whole
// filter. With an error every answer is true. It panics if found is shorter than keys.
func (g *Group[K]) TestBatch(ctx context.Context, member string, keys []K, found []bool) error {
	found = probe.SliceResults(len(keys), found)
	list, err := g.fetch(ctx, member)
	if err == nil {
		list.TestKeys(probe.KeysOf(g.keys, keys), found)
	}
	return fault.FailOpen(found, err)
}

// Filter returns a copy of member's filter.
func (g *Group[K]) Filter(ctx context.Context, member string) (*bloomsync.Filter[K], error) {
	list, err := g.fetch(ctx, member)
	if err != nil {
		return nil, err
	}
	var (
		stack   layer.Stack
		encoded bytes.Buffer
	)
	if err := stack.Start(list); err != nil {
		return nil, err
	}
	if _, err := file.Write(&encoded, stack.List()); err != nil {
		return nil, err
	}
	return bloomsync.Read[K](&encoded)
}

// Add adds key for member. A member at its 8 MiB gives [bloomsync.ErrTooLarge].
func (g *Group[K]) Add(ctx context.Context, member string, key K) error {
	return g.AddBatch(ctx, member, []K{key})
}

// AddBatch is Add for many keys. From 64 keys on it is many times faster for each.
func (g *Group[K]) AddBatch(ctx context.Context, member string, keys []K) error {
	return g.write(ctx, member, keys, nil)
}

// AddAll is AddBatch for the keys of an iterator, which may reuse its buffer.
func (g *Group[K]) AddAll(ctx context.Context, member string, keys iter.Seq[K]) error {
	return probe.InBatches(keys, keysPerTrip, func(batch []K) error { return g.AddBatch(ctx, member, batch) })
}

// AddIfNew adds key for member and reports whether it was absent. Of callers
// that race on a new key one gets true. A lost reply is an error, not a false.
func (g *Group[K]) AddIfNew(ctx context.Context, member string, key K) (bool, error) {
	var added [1]bool
	err := g.write(ctx, member, []K{key}, added[:])
	return added[0], err
}

// AddIfNewBatch sets added[i] to AddIfNew(keys[i]), in order.
// A true holds even if there is an error. It panics if
// added is shorter than keys.
func (g *Group[K]) AddIfNewBatch(ctx context.Context, member string, keys []K, added []bool) error {
	return g.write(ctx, member, keys, probe.SliceResults(len(keys), added))
}

// errOtherPlan means that the member was created with other sizes, or is damaged.
var errOtherPlan = fault.New(fault.ErrInterrupted, "the member keeps changing its size")

func (g *Group[K]) write(ctx context.Context, member string, keys []K, added []bool) error {
	clear(added)
	key, err := g.key(member)
	if err == nil {
		var done bool
		if done, err = g.swap(ctx, key, keys, added); done {
			return nil
		}
	}
	for p, replans := g.plan, 0; len(keys) > 0 && err == nil; {
		n := min(len(keys), keysPerTrip)
		err = g.send(ctx, key, p, keys[:n], added)
		if errors.Is(err, errOtherPlan) && replans < 3 {
			// Keys that did get in are repeated, and keep their answers.
			p, err = g.replan(ctx, key)
			replans++
			continue
		}
		keys, added = keys[n:], added[min(n, len(added)):]
	}
	return err
}

func (g *Group[K]) replan(ctx context.Context, key string) (plan, error) {
	m, err := g.get(ctx, key)
	if err != nil || m.shapes == nil {
		return g.plan, err
	}
	return planFrom(m.spec, m.shapes), nil
}

func (g *Group[K]) send(ctx context.Context, key string, p plan, keys []K, added []bool) error {
	parts := slices.Collect(slices.Chunk(p.hasher.Append(nil, probe.KeysOf(g.keys, keys)), keysPerScript))
	replies := make([]*redis.Cmd, len(parts))
	err := g.client.Run(ctx, func(b *pipe.Batch) {
		for i, digests := range parts {
			if replies[i] != nil && replies[i].Err() == nil {
				continue // an earlier attempt has its answers
			}
			args := append([]any{p.header, p.descriptors, g.ttl.Milliseconds(), len(digests)}, p.spots(digests)...)
			if added == nil {
				replies[i] = b.Script(addScript, []string{key}, args...)
			} else {
				replies[i] = b.ScriptOnce(addScript, []string{key}, args...)
			}
		}
	})
	if pipe.Abandoned(err) {
		return err
	}
	for i := 0; i < len(replies) && replies[i] != nil; i++ {
		reply, _ := replies[i].Text() // a failure is in err, or is of the key's type
		answers, stop, _ := strings.Cut(reply, ":")
		for j := 0; j < len(answers) && added != nil; j++ {
			added[i*keysPerScript+j] = added[i*keysPerScript+j] || answers[j] == '1'
		}
		switch {
		case pipe.WrongType(replies[i].Err()):
			err = wrongType(key)
		case stop == "other":
			err = cmp.Or(err, errOtherPlan)
		case stop == "full":
			err = fault.New(fault.ErrTooLarge, "key %s has reached the limit of 8 MiB; a member so large needs a filter of its own", key)
		}
	}
	return err
}

// Delete empties member.
func (g *Group[K]) Delete(ctx context.Context, member string) error {
	key, err := g.key(member)
	if err != nil {
		return err
	}
	return g.client.Do(ctx, "unlink", key).Err()
}
