package main

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/bloomsync/bloomsync"
)

// sizing is the flags that describe a new filter.
type sizing struct {
	capacity countFlag
	rate     rateFlag
	memory   sizeFlag
	window   time.Duration
	hash     hashFlag
	format
}

func (s *sizing) addFlags(cmd *cobra.Command, capacityHelp string) {
	cmd.Flags().VarP(&s.capacity, "capacity", "n", capacityHelp)
	cmd.Flags().VarP(&s.rate, "rate", "r", "false positive rate")
	s.hash.addFlag(cmd, "hash of a new filter's text keys")
	s.format.addFlags(cmd, true)
}

func (s sizing) options() []bloomsync.FilterOption {
	opts := s.hash.appendOption([]bloomsync.FilterOption{bloomsync.Window(s.window)})
	if s.foldCase {
		return append(opts, bloomsync.Seed(bloomsync.LowerCaseSeed))
	}
	return opts
}

// checkMemory leaves a size that cannot be worked out to the library, which names the cause.
func (s sizing) checkMemory() error {
	bytes, _ := bloomsync.SizeFor(uint64(s.capacity), float64(s.rate), s.options()...)
	return checkMemory(cmp.Or(uint64(s.memory), bytes))
}

func newFilter[K bloomsync.Key](s sizing) (*bloomsync.Filter[K], error) {
	if err := s.checkMemory(); err != nil {
		return nil, err
	}
	if s.memory > 0 {
		return bloomsync.NewSized[K](uint64(s.capacity), uint64(s.memory), s.options()...)
	}
	return bloomsync.New[K](uint64(s.capacity), float64(s.rate), s.options()...)
}

func buildCommand() *cobra.Command {
	var (
		s = sizing{rate: defaultRate}
		w writing
	)
	cmd := &cobra.Command{
		Use:   "build FILTER [FILE...]",
		Short: "Make a filter from lists of keys",
		Example: `  bloomsync build blocked.bloom urls.txt --rate 0.1%
  psql -Atc 'select id from users' | bloomsync build redis://localhost/users --integers --replace
  bloomsync build top.bloom top-1m.csv.gz --column domain --fold-case
  bloomsync build ads.bloom hosts --field 2- --comment '#'`,
		Args: arguments(1, -1),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx := cmd.Context()
			p, err := parsePlace(ctx, args[0])
			if err != nil {
				return err
			}
			if err := w.prepare(ctx, p); err != nil {
				return err
			}
			if err := w.checkKeys(ctx, p, holds{s.integers, s.foldCase}); err != nil {
				return err
			}
			in, err := openInput(&s.format, nil, args[1:])
			if err != nil {
				return err
			}
			if s.integers {
				return build(ctx, p, in, s, w, integerKeys)
			}
			return build(ctx, p, in, s, w, textKeys)
		},
	}
	s.addFlags(cmd, "number of keys to size for (default: the number of lines)")
	cmd.Flags().VarP(&s.memory, "memory", "m", "fixed size, in place of a rate")
	cmd.MarkFlagsMutuallyExclusive("rate", "memory")
	w.addFlags(cmd)
	return cmd
}

func build[K bloomsync.Key](ctx context.Context, p place, in input, s sizing, w writing, k kind[K]) (err error) {
	if s.capacity == 0 {
		lines, err := in.count(ctx)
		if err != nil {
			return err
		}
		// An empty filter says no to everything, and the usual cause is a failed command upstream.
		if s.capacity = countFlag(lines); lines == 0 {
			return errors.New("there are no keys; to build an empty filter, give --capacity")
		}
	}
	f := &local[K]{kind: k}
	if f.Filter, err = newFilter[K](s); err != nil {
		return p.explain(err)
	}
	isEmpty := true
	if err := in.each(ctx, "adding", func(b *block) error {
		isEmpty = isEmpty && len(b.keys) == 0
		return f.add(ctx, b)
	}); err != nil {
		return err
	}
	if err := w.checkEmpty(isEmpty); err != nil {
		return err
	}
	warnIfOverfull(p.label, f.Stats())
	return f.store(ctx, p, w)
}
