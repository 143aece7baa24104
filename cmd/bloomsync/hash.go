package main

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bloomsync/bloomsync"
)

// hashFlag is the hash algorithm of a new filter.
type hashFlag string

const (
	metroHash hashFlag = "metro"
	xxh3Hash  hashFlag = "xxh3"
)

func (h *hashFlag) addFlag(cmd *cobra.Command, usage string) {
	*h = metroHash
	cmd.Flags().Var(h, "hash", usage+": metro, which every release reads, or xxh3, which is faster")
}

func (h *hashFlag) Set(text string) error {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "metro", "metrohash":
		*h = metroHash
	case "xxh3":
		*h = xxh3Hash
	default:
		return errors.New("expected metro or xxh3; the rate selects the digest width")
	}
	return nil
}

func (h *hashFlag) String() string { return string(*h) }
func (*hashFlag) Type() string     { return "NAME" }

// appendOption appends the library's option for h, if it needs one.
func (h *hashFlag) appendOption(opts []bloomsync.FilterOption) []bloomsync.FilterOption {
	if *h == xxh3Hash {
		return append(opts, bloomsync.XXH3())
	}
	return opts
}
