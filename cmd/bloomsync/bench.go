package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/bloomsync/bloomsync"
)

func benchCommand() *cobra.Command {
	capacity := countFlag(1e6)
	cmd := &cobra.Command{
		Use:   "bench URL",
		Short: "Compare local and remote lookups on your own Redis",
		Long: `Compare local and remote lookups on your own Redis. It writes two filters under
random names for a few seconds and removes them. If it is killed they expire in
ten minutes.`,
		Example: "  bloomsync bench redis://localhost",
		Args:    arguments(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			server, err := parseServer(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			return server.explain(bench(cmd.Context(), server, uint64(capacity)))
		},
	}
	cmd.Flags().VarP(&capacity, "capacity", "n", "number of keys in each filter")
	return cmd
}

// trial calls run on new keys, size at a time, for half a second or up to limit keys.
type trial struct {
	name  string
	size  int
	limit uint64
	run   func(keys []string) error
}

func bench(ctx context.Context, server place, capacity uint64) (err error) {
	rdb, name := server.rdb, "bloomsync-bench-"+rand.Text()
	create, ttl := bloomsync.CreateIfMissing(capacity, defaultRate), bloomsync.TTL(10*time.Minute)
	cleanup := context.WithoutCancel(ctx)
	// No other process knows these filters, so their tombstones can go too.
	remove := func(name string) error {
		if err := bloomsync.Delete(cleanup, rdb, name); err != nil {
			return err
		}
		return rdb.Del(cleanup, "bloomsync:{"+name+"}:meta").Err()
	}

	shared, err := bloomsync.Open[string](ctx, rdb, name, create, ttl)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, shared.Close(cleanup), remove(name)) }()
	remote, err := bloomsync.OpenRemote[string](ctx, rdb, name+"-remote", create, ttl)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, remote.Close(cleanup), remove(name+"-remote")) }()

	found := make([]bool, 1000)
	each := func(call func(string) (bool, error)) func([]string) error {
		return func(keys []string) (err error) {
			for i := 0; i < len(keys) && err == nil; i++ {
				_, err = call(keys[i])
			}
			return err
		}
	}
	rows := [][]string{{"OPERATION", "TIME A KEY", "KEYS A SECOND"}}
	for _, t := range []trial{
		{"Shared.AddBatch of 10,000, flushed", 10_000, capacity, func(keys []string) error { return errors.Join(shared.AddBatch(ctx, keys), shared.Flush(ctx)) }},
		{"Remote.AddBatch of 1,000", 1000, capacity, func(keys []string) error { return remote.AddBatch(ctx, keys) }},
		{"Remote.Add", 1, capacity, func(keys []string) error { return remote.Add(ctx, keys[0]) }},
		{"Shared.Test (local)", 10_000, 3e6, each(shared.Test)},
		{"Shared.TestBatch of 1,000 (local)", 1000, 3e6, func(keys []string) error { return shared.TestBatch(keys, found) }},
		{"Remote.Test", 1, 3e6, each(func(key string) (bool, error) { return remote.Test(ctx, key) })},
		{"Remote.TestBatch of 1,000", 1000, 3e6, func(keys []string) error { return remote.TestBatch(ctx, keys, found) }},
	} {
		nanos, err := t.measure(ctx)
		if err != nil {
			return err
		}
		rows = append(rows, []string{t.name, humanize.SIWithDigits(nanos/1e9, 1, "s"), showCount(uint64(1e9 / nanos))})
	}
	return printTable(rows)
}

func (t trial) measure(ctx context.Context) (nanosPerKey float64, err error) {
	var (
		spent time.Duration
		done  uint64
	)
	prefix, keys := rand.Text()[:8], make([]string, t.size)
	for spent < 500*time.Millisecond && done < t.limit && err == nil {
		for i := range keys {
			keys[i] = prefix + strconv.FormatUint(done+uint64(i), 10)
		}
		start := time.Now()
		err = errors.Join(t.run(keys), ctx.Err())
		spent, done = spent+time.Since(start), done+uint64(len(keys))
	}
	if err != nil {
		return 0, fmt.Errorf("%s: %w", t.name, err)
	}
	return float64(spent) / float64(done), nil
}
