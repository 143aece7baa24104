// Command bloomsync builds, queries and operates Bloom filters in files and in Redis.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/spf13/cobra"

	"github.com/bloomsync/bloomsync"
)

// errNoMatch makes test exit with 1, as grep does.
var errNoMatch = errors.New("no line was selected")

func main() {
	redis.SetLogger(silence{})
	setSoftMemoryLimit()
	signals := []os.Signal{os.Interrupt, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(context.Background(), signals...)
	// A second Ctrl-C does not wait for the cleanup. But timeout(1) sends its one signal twice.
	context.AfterFunc(ctx, func() { time.AfterFunc(time.Second, stop) })
	err := rootCommand().ExecuteContext(ctx)
	releaseLocks()
	switch _, mustShow := errors.AsType[unsaved](err); {
	case err == nil:
	case ctx.Err() != nil && !mustShow:
		os.Exit(130)
	case errors.Is(err, syscall.EPIPE) && !mustShow && !errors.Is(err, bloomsync.ErrTryAgain): // the reader has left, as head does
		os.Exit(141)
	case errors.Is(err, errNoMatch):
		os.Exit(1)
	default:
		say("%v", err)
		os.Exit(2)
	}
}

// silence drops go-redis's own log; what matters comes back as an error.
type silence struct{}

func (silence) Printf(context.Context, string, ...any) {}

// say writes a message to standard error.
func say(format string, args ...any) {
	message := strings.ReplaceAll(fmt.Sprintf(format, args...), "bloomsync: ", "")
	fmt.Fprintln(os.Stderr, "bloomsync:", redact(message, os.Args[1:]))
}

// redacting is for cobra's own messages, some of which quote the arguments.
type redacting struct{ io.Writer }

func (w redacting) Write(p []byte) (int, error) {
	_, err := io.WriteString(w.Writer, redact(string(p), os.Args[1:]))
	return len(p), err
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "bloomsync",
		Short: "Build, query and operate Bloom filters in files and in Redis",
		Long: `Build, query and operate Bloom filters in files and in Redis.

A FILTER is a file's path, or a URL that ends in the filter's name:

  redis://HOST:PORT/NAME                    one server, or any node of a Cluster
  rediss://USER@HOST:PORT/DB/NAME           with TLS, a user and a database
  redis://SENTINEL:PORT/NAME?master_name=M  through Sentinel

Add more Cluster nodes or sentinels with ?addr=HOST:PORT. The password is read
from ` + passwordVariable + `, and a sentinel's from ` + sentinelPasswordVariable + `.

A list has one key a line. Line endings, empty lines and a byte-order mark are
dropped, and gzip, zstd and bzip2 are unpacked. Flags read CSV, fields and
comments. With no FILE, or with -, standard input is read.`,
		Example: `  bloomsync build words.bloom /usr/share/dict/words
  bloomsync test -v words.bloom -k speling
  bloomsync copy words.bloom redis://localhost/words`,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	if info, ok := debug.ReadBuildInfo(); ok {
		root.Version = info.Main.Version
	}
	root.SetOut(redacting{os.Stdout})
	root.SetErr(redacting{os.Stderr})
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see '%s --help'", err, cmd.CommandPath())
	})
	root.AddCommand(planCommand(), buildCommand(), addCommand(), testCommand(), dedupeCommand(),
		infoCommand(), listCommand(), verifyCommand(), copyCommand(), mergeCommand(), deleteCommand(),
		expireCommand(), mirrorCommand(), serveCommand(), benchCommand())
	return root
}

// arguments checks their number; most is -1 for any.
func arguments(least, most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < least || most >= 0 && len(args) > most {
			return fmt.Errorf("usage: %s", cmd.UseLine())
		}
		return nil
	}
}
