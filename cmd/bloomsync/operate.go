package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/bloomsync/bloomsync"
)

// The commands that change a live filter's settings.

func inRedis(ctx context.Context, arg string, change func(place) error) error {
	p, err := parsePlace(ctx, arg)
	if err != nil {
		return err
	} else if p.rdb == nil {
		return fmt.Errorf("%s is a file, and this command is for a filter in Redis", p.label)
	}
	return p.explain(p.explainMissing(ctx, change(p)))
}

func parseTTL(text string) (time.Duration, error) {
	if text == "never" {
		return 0, nil
	}
	// 0 would delete a key in Redis, and keep a filter in the library.
	if ttl := new(durationFlag); ttl.Set(text) == nil && *ttl > 0 {
		return time.Duration(*ttl), nil
	}
	return 0, fmt.Errorf("want a time such as 90s, 24h or 7d, or never, not %q", text)
}

func expireCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "expire FILTER TIME|never",
		Short: "Set or remove the TTL of a filter in Redis",
		Example: `  bloomsync expire redis://localhost/seen 24h
  bloomsync expire redis://localhost/seen never`,
		Args: arguments(2, 2),
		RunE: func(cmd *cobra.Command, args []string) error {
			ttl, err := parseTTL(args[1])
			if err != nil {
				return err
			}
			return inRedis(cmd.Context(), args[0], func(p place) error { return bloomsync.Expire(cmd.Context(), p.rdb, p.name, ttl) })
		},
	}
}

func mirrorCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "mirror FILTER",
		Short: "Keep the first lookup of OpenRemote cheap for a filter in Redis",
		Long: `Keep the first lookup of OpenRemote cheap for a filter in Redis. Its writers keep
running, and from then on move their keys from the log to the shards within a
second, at some cost to writes. Only deleting the filter undoes that.`,
		Example: `  bloomsync mirror redis://localhost/users`,
		Args:    arguments(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return inRedis(cmd.Context(), args[0], func(p place) error { return bloomsync.StartMirroring(cmd.Context(), p.rdb, p.name) })
		},
	}
}
