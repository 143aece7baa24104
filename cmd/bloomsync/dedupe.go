package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/spf13/cobra"
)

func dedupeCommand() *cobra.Command {
	s := sizing{rate: 1e-9, prints: true, keepsBlanks: true}
	cmd := &cobra.Command{
		Use:   "dedupe [FILTER]",
		Short: "Pass each line of standard input once, in order",
		Long: `Pass each line of standard input once, in order. A false positive drops a line
that is new, so the default rate is 1e-9. Lines that differ in their blanks are
different, unless --trim is given.

With a file as FILTER, the lines that were printed are remembered from run to
run. The file is saved at the end, on a signal, and every few seconds. With a
filter in Redis, each line passes once across all processes. A missing FILTER is
created; an existing one keeps its own size, rate, hash and window. If it is full
and cannot grow, the command stops with an error. With no FILTER the default hash
is xxh3.`,
		Example: `  bloomsync dedupe < urls.txt
  tail -f access.log | bloomsync dedupe redis://localhost/seen --window 1h`,
		Args: arguments(0, 1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			var p place
			if len(args) > 0 {
				if p, err = parsePlace(cmd.Context(), args[0]); err != nil {
					return err
				}
			} else if !cmd.Flags().Changed("hash") {
				s.hash = xxh3Hash // nothing is stored, so no other release has to read it
			}
			return dedupe(cmd.Context(), p, s, cmd.Flags().Changed("rate"))
		},
	}
	s.addFlags(cmd, "number of distinct lines to size for; the filter grows past it")
	cmd.Flags().VarP((*durationFlag)(&s.window), "window", "w", "pass a line again once it has not been seen for this long, such as 10m")
	return cmd
}

// guessLines sizes for a file on standard input, since growing is slower than
// starting large. Its lines may be mostly repeats, so the guess is bounded.
func guessLines() countFlag {
	const least, most = 1e6, 20e6
	if sizeOf(os.Stdin) <= 0 {
		return least
	}
	sample := make([]byte, 1<<20)
	n, _ := os.Stdin.ReadAt(sample, 0) // a failure shows when the lines are read
	lines := float64(bytes.Count(sample[:n], []byte{'\n'})) * float64(sizeOf(os.Stdin)) / float64(n+1)
	return countFlag(min(max(1.03*lines, least), most))
}

func dedupe(ctx context.Context, p place, s sizing, rateGiven bool) error {
	if s.capacity == 0 {
		s.capacity = guessLines()
	}
	in, err := openInput(&s.format, nil, nil)
	if err != nil {
		return err
	}
	p.label = cmp.Or(p.label, "dedupe")
	f, err := open(ctx, p, &s.format, access{write: true, create: &s})
	if err != nil {
		return err
	}
	stats := f.stats()
	if s.window != 0 && s.window != stats.Window {
		return fmt.Errorf("%s exists with another window: %v", p.label, stats.Window)
	}
	if stats.TargetRate > float64(s.rate) && (rateGiven || stats.TargetRate > 1e-6) {
		say("warning: %s exists with a rate of %s, and up to that share of new lines is dropped", p.label, showRate(stats.TargetRate))
	}
	signal.Ignore(syscall.SIGPIPE) // a closed pipe is then an error, after which the filter is still saved
	out, label := printer{end: s.lineEnd(), withHeader: true}, labelUnlessPrinting("deduplicating", false)
	if (p.path != "" || p.rdb != nil) && sizeOf(os.Stdout) < 0 {
		out.mostBytes = wholeWrite
	}
	var changed atomic.Bool
	if p.path != "" {
		err = dedupeIntoFile(ctx, in, label, &out, f.(unprintedFinder), &changed)
	} else {
		err = dedupeByClaims(ctx, in, label, &out, f, p.rdb != nil)
	}
	if errors.Is(err, errFilterFull) {
		err = p.explain(err)
	} else {
		warnIfOverfull(p.label, f.stats())
	}
	save := func() error { return p.explain(f.finish(context.WithoutCancel(ctx))) } // a signal may have ended ctx
	changed.Store(false)
	errSave := save()
	if errSave == nil && changed.Load() { // a write that was given up has ended meanwhile
		errSave = save()
	}
	if errSave != nil && (err == nil || p.path != "") {
		return unsaved{errors.Join(errSave, ignoreCancelled(err))}
	}
	return err
}

// unsaved is an error that must be shown even after a signal.
type unsaved struct{ error }

func ignoreCancelled(err error) error {
	if errors.Is(err, context.Canceled) {
		return nil
	}
	return err
}

// unprintedFinder is a filter in memory.
type unprintedFinder interface {
	filter
	// findNew is addIfNew that leaves the filter as it is. keep then adds a range of the keys.
	findNew(*block) ([]bool, error)
	keep(from, to int)
}

// dedupeIntoFile adds a line only once it is printed, so the file can be saved at any moment.
func dedupeIntoFile(ctx context.Context, in input, label string, out *printer, f unprintedFinder, changed *atomic.Bool) error {
	ended := eachInBackground(ctx, in, label, lastWrite, func(b *block) error {
		isNew, err := f.findNew(b)
		if err != nil {
			return err
		}
		for from := 0; ; {
			to, err := out.printSome(b, from, isNew, true)
			f.keep(from, to)
			changed.Store(true)
			if err = cmp.Or(err, ctx.Err()); err != nil || to == len(b.lines) {
				return err
			}
			from = to
		}
	})
	const leastPause = 3 * time.Second
	for pause := leastPause; ; {
		select {
		case err := <-ended:
			return err
		case <-time.After(pause):
			if began := time.Now(); changed.Swap(false) {
				if err := f.finish(context.WithoutCancel(ctx)); err != nil {
					return err
				}
				pause = max(leastPause, 20*time.Since(began))
			}
		}
	}
}

// dedupeByClaims finishes its block after a signal: nobody else will print the lines that it has won.
func dedupeByClaims(ctx context.Context, in input, label string, out *printer, f filter, isShared bool) error {
	const lastClaims = 5 * time.Second
	work, abandon := context.WithCancel(context.WithoutCancel(ctx))
	defer abandon()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(lastClaims, abandon) })()
	var inBlock atomic.Bool
	patience := lastWrite
	if isShared {
		patience += lastClaims
	}
	err := <-eachInBackground(ctx, in, label, patience, func(b *block) error {
		inBlock.Store(true)
		added, err := f.addIfNew(work, b)
		if len(added) == len(b.keys) {
			err = cmp.Or(out.print(b, added, true), err)
		}
		inBlock.Store(err != nil)
		return err
	})
	if isShared && ctx.Err() != nil && inBlock.Load() {
		return unsaved{errors.Join(errors.New("it was stopped while Redis or its reader was stalled, so some lines may be printed by nobody"), ignoreCancelled(err))}
	}
	return err
}

// lastWrite is how long a reader may take for the last lines after a signal.
const lastWrite = 500 * time.Millisecond

// eachInBackground gives the result of in.each. A write can block for ever, so once ctx has ended it waits only for patience.
func eachInBackground(ctx context.Context, in input, label string, patience time.Duration, visit func(*block) error) <-chan error {
	ended := make(chan error, 2)
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(patience, func() { ended <- ctx.Err() }) })
	go func() {
		defer stop()
		ended <- in.each(ctx, label, visit)
	}()
	return ended
}
