// Package peer is one user of a filter. It is compiled against both the release
// and the current code, so it may use only the API of version 1.
package peer

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
)

// Name is the filter's.
const Name = "compat"

// Config says where the filter is and how to make it.
type Config struct {
	Addr        string
	Capacity    uint64
	Rate        float64
	Window, TTL time.Duration
	Mirror      bool
}

// Request is one operation; Peer.do lists them.
type Request struct {
	Op   string
	Keys []string
	Config
}

// Reply is an operation's outcome.
type Reply struct {
	Answers []bool // one for each key
	Info    bloomsync.Info
	Err     string
	Matches []string // the texts of the library's errors that Err matches
}

// Peer holds the open handles. It takes one request at a time.
type Peer struct {
	rdb    *redis.Client
	shared *bloomsync.Shared[string]
	remote *bloomsync.Remote[string]
}

// Do has the form that net/rpc needs. The operation's error is in the reply.
func (p *Peer) Do(r Request, reply *Reply) error {
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	defer cancel()
	if p.rdb == nil {
		p.rdb = redis.NewClient(&redis.Options{Addr: r.Addr})
	}
	reply.Answers = make([]bool, len(r.Keys))
	if err := p.do(ctx, r, reply); err != nil {
		reply.Err = err.Error()
		for _, kind := range []error{bloomsync.ErrVersion} {
			if errors.Is(err, kind) {
				reply.Matches = append(reply.Matches, kind.Error())
			}
		}
	}
	return nil
}

func (p *Peer) do(ctx context.Context, r Request, reply *Reply) (err error) {
	switch r.Op {
	case "open":
		return p.open(ctx, r.Config)
	case "open from":
		return p.openFrom(ctx, r)
	case "close":
		if p.remote != nil {
			err = p.remote.Close(ctx)
		}
		if p.shared != nil {
			err = errors.Join(err, p.shared.Close(ctx))
		}
		return err
	case "exit":
		return p.rdb.Close()
	case "add":
		return errors.Join(p.shared.AddBatch(ctx, r.Keys), p.shared.Flush(ctx))
	case "claim":
		return p.shared.AddIfNewBatch(ctx, r.Keys, reply.Answers)
	case "test":
		return errors.Join(p.shared.Sync(ctx), p.shared.TestBatch(r.Keys, reply.Answers))
	case "remote add":
		return p.remote.AddBatch(ctx, r.Keys)
	case "remote claim":
		return p.remote.AddIfNewBatch(ctx, r.Keys, reply.Answers)
	case "remote test":
		return p.remote.TestBatch(ctx, r.Keys, reply.Answers)
	case "load":
		f, err := bloomsync.Load[string](ctx, p.rdb, Name)
		if err == nil {
			f.TestBatch(r.Keys, reply.Answers)
		}
		return err
	case "read file":
		_, err = bloomsync.Read[string](strings.NewReader(r.Keys[0]))
		return err
	case "verify":
		reply.Info, err = bloomsync.Verify(ctx, p.rdb, Name)
		return err
	case "save", "replace":
		return p.store(ctx, r)
	case "begin rebuild":
		return p.beginRebuild(r.Keys)
	case "expire":
		return bloomsync.Expire(ctx, p.rdb, Name, r.TTL)
	case "delete":
		return bloomsync.Delete(ctx, p.rdb, Name)
	}
	return fmt.Errorf("unknown operation %q", r.Op)
}

func (p *Peer) open(ctx context.Context, c Config) (err error) {
	opts := []bloomsync.OpenOption{bloomsync.CreateIfMissing(c.Capacity, c.Rate, bloomsync.Window(c.Window)), bloomsync.TTL(c.TTL)}
	if c.Mirror {
		opts = append(opts, bloomsync.Mirror())
	}
	if p.shared, err = bloomsync.Open[string](ctx, p.rdb, Name, opts...); err == nil && c.Mirror {
		p.remote, err = bloomsync.OpenRemote[string](ctx, p.rdb, Name)
	}
	return err
}

// openFrom takes the request's keys for the table.
func (p *Peer) openFrom(ctx context.Context, r Request) (err error) {
	opts := []bloomsync.OpenOption{bloomsync.CreateIfMissing(r.Capacity, r.Rate), bloomsync.Grace(10 * time.Millisecond)}
	if r.Mirror {
		opts = append(opts, bloomsync.Mirror())
	}
	p.shared, err = bloomsync.OpenFrom(ctx, p.rdb, Name, func(_ context.Context, add func(string)) error {
		for _, key := range r.Keys {
			add(key)
		}
		return nil
	}, opts...)
	if err == nil && r.Mirror {
		p.remote, err = bloomsync.OpenRemote[string](ctx, p.rdb, Name)
	}
	return err
}

func (p *Peer) store(ctx context.Context, r Request) error {
	f, err := bloomsync.New[string](r.Capacity, r.Rate)
	if err != nil {
		return err
	}
	f.AddBatch(r.Keys)
	if r.Op == "replace" {
		return bloomsync.Replace(ctx, p.rdb, Name, f)
	}
	return bloomsync.Save(ctx, p.rdb, Name, f)
}

// beginRebuild returns once the rebuild is scanning. The scan never ends.
func (p *Peer) beginRebuild(keys []string) error {
	scanning := make(chan struct{})
	failed := make(chan error, 1)
	go func() {
		ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
		defer cancel()
		failed <- p.shared.Rebuild(ctx, func(ctx context.Context, add func(string)) error {
			for _, key := range keys {
				add(key)
			}
			close(scanning)
			<-ctx.Done()
			return ctx.Err()
		}, bloomsync.Grace(10*time.Millisecond))
	}()
	select {
	case <-scanning:
		return nil
	case err := <-failed:
		return err
	}
}
