package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/bloomsync/bloomsync"
)

// The commands that take keys to an existing filter.

func openWithInput(ctx context.Context, form *format, args, flagged []string, a access) (place, filter, input, error) {
	p, err := parsePlace(ctx, args[0])
	if err != nil {
		return p, nil, input{}, err
	}
	in, err := openInput(form, flagged, args[1:])
	if err != nil {
		return p, nil, in, err
	}
	a.few = len(in.lists) == 0
	f, err := open(ctx, p, form, a)
	if errors.Is(err, bloomsync.ErrMismatch) && len(args) > 1 && p.rdb == nil && checkIsFilter(p.path) != nil {
		err = fmt.Errorf("%s is not a bloomsync file; the FILTER comes before the lists", p.label)
	}
	return p, f, in, err
}

func addKeyFlag(cmd *cobra.Command, keys *[]string) {
	cmd.Flags().StringArrayVarP(keys, "key", "k", nil, "a key; may be repeated")
}

func addCommand() *cobra.Command {
	var (
		keys []string
		form format
	)
	cmd := &cobra.Command{
		Use:   "add FILTER [FILE...]",
		Short: "Add keys to a filter",
		Long: `Add keys to a filter. A file is changed only if all goes well. In Redis, keys
take effect as they are read.`,
		Example: `  bloomsync add blocked.bloom more-urls.txt
  bloomsync add redis://localhost/blocked -k evil.example`,
		Args: arguments(1, -1),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx := cmd.Context()
			p, f, in, err := openWithInput(ctx, &form, args, keys, access{write: true})
			if err != nil {
				return err
			}
			if err := in.each(ctx, "adding", func(b *block) error { return f.add(ctx, b) }); err != nil {
				if p.rdb != nil {
					// The keys read so far are still sent.
					ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
					defer cancel()
					err = errors.Join(err, f.finish(ctx))
				}
				return err
			}
			warnIfOverfull(p.label, f.stats())
			return p.explain(f.finish(ctx))
		},
	}
	addKeyFlag(cmd, &keys)
	form.addFlags(cmd, false)
	return cmd
}

// labelUnlessPrinting keeps a progress bar out of output on the same terminal.
// The far end of a pipe may be writing to it too.
func labelUnlessPrinting(label string, silent bool) string {
	if silent || sizeOf(os.Stdout) >= 0 {
		return label
	}
	return ""
}

var errEnough = errors.New("a line was selected")

func testCommand() *cobra.Command {
	var (
		keys                  []string
		absent, quiet, counts bool
		form                  = format{prints: true}
		out                   printer
	)
	cmd := &cobra.Command{
		Use:   "test FILTER [FILE...]",
		Short: "Print the lines that may be in a filter",
		Long: `Print the lines that may be in a filter. The exit status is 0 if a line is
selected, 1 if none is, and 2 after an error.`,
		Example: `  bloomsync test blocked.bloom visits.txt
  bloomsync test -v redis://localhost/users -k ann -k bob`,
		Args: arguments(1, -1),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx := cmd.Context()
			out.end, out.silent = form.lineEnd(), counts || quiet
			_, f, in, err := openWithInput(ctx, &form, args, keys, access{})
			if err != nil {
				return err
			}
			err = in.each(ctx, labelUnlessPrinting("testing", out.silent), func(b *block) error {
				found, err := f.test(ctx, b)
				if err != nil {
					return err
				}
				if err = out.print(b, found, !absent); quiet && out.count > 0 {
					return errEnough
				}
				return err
			})
			if errors.Is(err, errEnough) {
				return nil
			} else if err == nil && counts && !quiet {
				_, err = fmt.Println(out.count)
			}
			if err == nil && out.count == 0 {
				return errNoMatch
			}
			return err
		},
	}
	addKeyFlag(cmd, &keys)
	cmd.Flags().BoolVarP(&absent, "invert-match", "v", false, "select the lines that are certainly absent")
	cmd.Flags().BoolVarP(&counts, "count", "c", false, "print only the number of selected lines")
	cmd.Flags().BoolVarP(&quiet, "quiet", "q", false, "print nothing, and stop at the first selected line")
	form.addFlags(cmd, false)
	return cmd
}
