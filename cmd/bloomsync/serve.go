package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/http"
	"os"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/cmd/bloomsync/internal/sidecar"
)

const servePasswordVariable = "BLOOMSYNC_SERVE_PASSWORD"

// serving is the flags of serve.
type serving struct {
	listen, metrics        string
	readOnly, fresh        bool
	capacity               countFlag
	rate                   rateFlag
	hash                   hashFlag
	maxClients, maxFilters int
	maxMemory              sizeFlag
}

func serveCommand() *cobra.Command {
	s := serving{capacity: 100, rate: defaultRate} // as in RedisBloom
	cmd := &cobra.Command{
		Use:   "serve [URL|FOLDER] [FILTER...]",
		Short: "Answer RedisBloom's commands, for programs in any language",
		Long: `Answer RedisBloom's commands, for programs in any language. Lookups are answered
from this process's memory, and adds once they are stored.

Given a server's URL or a folder, it serves every filter there, and clients can
create more. As in RedisBloom, a name that has no filter then counts as an empty
one. A FILTER that is named here must exist, and if it goes missing its lookups
fail. A file is served under its name without ".bloom".

Any address but loopback or a Unix socket needs a password in ` + servePasswordVariable + `.`,
		Example: `  bloomsync serve redis://localhost &
  redis-cli -p 6390 BF.ADD seen https://example.com/
  bloomsync serve blocked.bloom --read-only --listen /run/bloomsync.sock`,
		Args: arguments(1, -1),
		RunE: func(cmd *cobra.Command, args []string) error { return s.run(cmd.Context(), args) },
	}
	flags := cmd.Flags()
	flags.StringVarP(&s.listen, "listen", "l", "127.0.0.1:6390", "`ADDRESS` to listen on: HOST:PORT, or a Unix socket's path")
	flags.StringVar(&s.metrics, "metrics", "", "`ADDRESS` at which to serve /metrics for Prometheus")
	flags.BoolVar(&s.readOnly, "read-only", false, "refuse every change")
	flags.BoolVar(&s.fresh, "fresh", false, `confirm each "no" with Redis, so that it covers what other processes have just added`)
	flags.VarP(&s.capacity, "capacity", "n", "of a filter that an add creates")
	flags.VarP(&s.rate, "rate", "r", "of a filter that an add creates")
	s.hash.addFlag(cmd, "hash of a filter that a client creates")
	flags.IntVar(&s.maxClients, "max-clients", 4096, "most connections")
	flags.IntVar(&s.maxFilters, "max-filters", 1024, "most open filters")
	flags.Var(&s.maxMemory, "max-memory", "most memory for open filters (default: 40% of what is free, or 1GB where that is unknown)")
	return cmd
}

func (s serving) config() (sidecar.Config, error) {
	memory := uint64(1e9)
	if free, known := availableMemory(); known {
		memory = free / 10 * 4 // a filter that is being replaced is there twice
	}
	config := sidecar.Config{
		Default: sidecar.Spec{Capacity: uint64(s.capacity), Rate: float64(s.rate)}, ReadOnly: s.readOnly,
		Password: os.Getenv(servePasswordVariable), Redact: func(text string) string { return redact(text, os.Args[1:]) },
		MaxClients: s.maxClients, MaxFilters: s.maxFilters, MaxMemory: cmp.Or(uint64(s.maxMemory), memory),
	}
	if s.maxClients < 1 || s.maxFilters < 1 {
		return config, errors.New("--max-clients and --max-filters must be 1 or more")
	}
	_, err := bloomsync.SizeFor(config.Default.Capacity, config.Default.Rate)
	return config, err
}

func (s serving) run(ctx context.Context, args []string) error {
	config, err := s.config()
	if err != nil {
		return err
	}
	if os.Getenv("GOMAXPROCS") == "" {
		// Its clients run on the same cores, and threads that compete with them cost a quarter of the speed.
		runtime.GOMAXPROCS(max(1, runtime.GOMAXPROCS(0)/2))
	}
	store := &served{readOnly: s.readOnly, fresh: s.fresh, hash: s.hash, named: map[string]place{}}
	for _, arg := range args {
		if err := store.include(ctx, arg); err != nil {
			return err
		}
	}
	config.Store, config.Required = store, slices.Sorted(maps.Keys(store.named))
	listener, _, err := listen(s.listen, config.Password)
	if err != nil {
		return err
	}
	defer func() { _ = listener.Close() }()
	server, err := sidecar.New(ctx, config)
	if err != nil {
		return err
	}
	if s.metrics != "" {
		scrapes, isLocal, err := listen(s.metrics, config.Password)
		if err != nil {
			return err
		}
		routes := http.NewServeMux()
		routes.Handle("GET /metrics", server.Metrics(!isLocal))
		web := &http.Server{Handler: routes, ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 5 * time.Minute}
		defer func() { _ = web.Close() }()
		go func() { _ = web.Serve(scrapes) }() // it ends only when it is closed
		say("metrics on %s", scrapes.Addr())
	}
	say("serving on %s", listener.Addr())
	if err := server.Serve(ctx, listener); err != nil {
		return unsaved{err}
	}
	return nil
}

// listen refuses an address that other machines can reach, unless there is a password.
func listen(address, password string) (listener net.Listener, isLocal bool, err error) {
	if looksLikeURL.MatchString(address) || !strings.ContainsAny(address, `:/\`) && !strings.HasSuffix(address, ".sock") {
		return nil, false, fmt.Errorf("want an address such as 127.0.0.1:6390 or /run/bloomsync.sock, not %q", address)
	}
	if !strings.Contains(address, ":") || strings.ContainsAny(address, `/\`) {
		clearDeadSocket(address)
		listener, err = net.Listen("unix", address)
		return listener, true, err
	}
	tcp, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, false, err
	}
	if isLocal = tcp.IP.IsLoopback(); !isLocal && password == "" {
		return nil, false, fmt.Errorf("other machines can reach %s, so it needs a password; set %s, or listen on 127.0.0.1", address, servePasswordVariable)
	}
	listener, err = net.Listen("tcp", tcp.String())
	return listener, isLocal, err
}

// clearDeadSocket removes the socket of a server that was killed.
func clearDeadSocket(path string) {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != fs.ModeSocket {
		return
	}
	if conn, err := net.Dial("unix", path); err == nil {
		_ = conn.Close()
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		_ = os.Remove(path) // listening tells of a failure
	}
}
