// Package redistest starts real Redis servers on loopback, and breaks them,
// for the tests, the benchmarks and the soak.
package redistest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
)

// BinaryVariable names the environment variable that points at another server binary.
const BinaryVariable = "BLOOMSYNC_REDIS_SERVER"

// T is the part of testing.TB that this package uses.
type T interface {
	Helper()
	Cleanup(func())
	Fatalf(format string, args ...any)
	Skipf(format string, args ...any)
}

func check(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// withSlack is limit, or four times that under the race detector, where the tests that run beside one can starve it.
func withSlack(limit time.Duration) time.Duration {
	if build, ok := debug.ReadBuildInfo(); ok && slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return 4 * limit
	}
	return limit
}

// WaitUntil polls try, and fails unless it returns nil within limit.
func WaitUntil(t T, limit time.Duration, try func() error) {
	t.Helper()
	limit = withSlack(limit)
	for deadline := time.Now().Add(limit); ; time.Sleep(20 * time.Millisecond) {
		err := try()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("after %v: %v", limit, err)
		}
	}
}

type quiet struct{}

func (quiet) Printf(context.Context, string, ...any) {}

// Staged faults would fill the output with go-redis's own log.
func init() { redis.SetLogger(quiet{}) }

// Server is one redis-server process, which keeps nothing on disk.
type Server struct {
	Addr string
	// Admin is a client for staging faults and looking at keys.
	Admin *redis.Client

	t       T
	command []string
	dir     string
	process *exec.Cmd
}

// Start starts a server with extra lines of configuration. Without a binary it
// skips the test, or in CI fails it.
func Start(t T, config ...string) *Server { return start(t, nil, config) }

func start(t T, flags, config []string) *Server {
	t.Helper()
	binary, err := exec.LookPath(cmp.Or(os.Getenv(BinaryVariable), "redis-server"))
	if err != nil && os.Getenv("CI")+os.Getenv(BinaryVariable) == "" {
		fmt.Fprintln(os.Stderr, "skipping a test: redis-server is not installed; run make test")
		t.Skipf("%v", err)
	}
	check(t, err)
	s := &Server{t: t, Addr: net.JoinHostPort("127.0.0.1", strconv.Itoa(freePort(t)))}
	s.dir, err = os.MkdirTemp("", "bloomsync-redis-")
	check(t, err)
	s.Admin = redis.NewClient(&redis.Options{Addr: s.Addr, MaxRetries: 1, DialerRetries: 1})
	t.Cleanup(func() {
		s.Kill()
		_ = s.Admin.Close()
		_ = os.RemoveAll(s.dir)
	})
	path := filepath.Join(s.dir, "redis.conf")
	base := []string{"bind 127.0.0.1", "port " + s.Port(), "logfile redis.log"}
	if flags == nil {
		base = append(base, `save ""`, "repl-diskless-sync-delay 0")
	}
	check(t, os.WriteFile(path, []byte(strings.Join(append(base, config...), "\n")+"\n"), 0o600))
	s.command = append([]string{binary, path}, flags...)
	s.Restart()
	return s
}

// Port is the port of Addr.
func (s *Server) Port() string { return s.Addr[strings.LastIndexByte(s.Addr, ':')+1:] }

// busOffset is the distance from a node's port to that of its Cluster bus.
const busOffset = 10000

// freePort keeps the port and its bus port below the ephemeral range, so that no
// client takes the port of a server that is down. A listener on a third port
// reserves it against the other test processes until the server is gone.
func freePort(t T) int {
	const first, count = 12000, 5000
	listen := func(port int) (net.Listener, error) { return net.Listen("tcp", "127.0.0.1:"+strconv.Itoa(port)) }
	isFree := func(port int) bool {
		l, err := listen(port)
		return err == nil && l.Close() == nil
	}
	for range 1000 {
		port := first + rand.IntN(count)
		if reservation, err := listen(port + count); err == nil {
			t.Cleanup(func() { _ = reservation.Close() })
			if isFree(port) && isFree(port+busOffset) {
				return port
			}
		}
	}
	t.Fatalf("no free port")
	return 0
}

// Kill is kill -9.
func (s *Server) Kill() {
	if s.process != nil {
		_ = s.process.Process.Kill()
		_ = s.process.Wait()
		s.process = nil
	}
}

// Restart starts the server again, empty.
func (s *Server) Restart() {
	s.t.Helper()
	s.Kill()
	_ = os.Remove(filepath.Join(s.dir, "dump.rdb")) // replication leaves one
	s.process = exec.Command(s.command[0], s.command[1:]...)
	s.process.Dir = s.dir
	DieWithParent(s.process)
	check(s.t, s.process.Start())
	WaitUntil(s.t, 20*time.Second, func() error {
		err := s.Admin.Ping(context.Background()).Err()
		if err != nil && !redis.HasErrorPrefix(err, "NOAUTH") {
			log, _ := os.ReadFile(filepath.Join(s.dir, "redis.log"))
			return fmt.Errorf("%w\n%s", err, log)
		}
		return nil
	})
}

// Signal sends a signal, such as STOP or CONT, to a process that the caller has started.
func Signal(t T, process *os.Process, name string) {
	t.Helper()
	check(t, exec.Command("sh", "-c", "kill -"+name+" "+strconv.Itoa(process.Pid)).Run())
}

// Signal sends a signal to the server. Where /proc tells, it waits for a STOP to
// take effect: on a busy machine the server can go on answering for a while.
func (s *Server) Signal(name string) {
	Signal(s.t, s.process.Process, name)
	for name == "STOP" {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", s.process.Process.Pid))
		if _, state, _ := strings.Cut(string(stat), ") "); err != nil || strings.HasPrefix(state, "T") || strings.HasPrefix(state, "Z") {
			return
		}
		time.Sleep(time.Millisecond)
	}
}

// Do runs a command that must succeed.
func (s *Server) Do(args ...any) *redis.Cmd {
	s.t.Helper()
	cmd := s.Admin.Do(context.Background(), args...)
	check(s.t, cmd.Err())
	return cmd
}

// Configure sets pairs of options and values, one at a time as Redis 6.2 needs.
func (s *Server) Configure(pairs ...any) {
	s.t.Helper()
	for pair := range slices.Chunk(pairs, 2) {
		s.Do("config", "set", pair[0], pair[1])
	}
}

// Keys returns the keys that match pattern.
func (s *Server) Keys(pattern string) []string {
	keys, err := s.Admin.Keys(context.Background(), pattern).Result()
	check(s.t, err)
	return keys
}

// Info returns a field of INFO, or "" if the server does not answer.
func (s *Server) Info(section, field string) string {
	_, rest, _ := strings.Cut(s.Admin.Info(context.Background(), section).Val(), "\n"+field+":")
	value, _, _ := strings.Cut(rest, "\r")
	return value
}

// Number returns a numeric field of INFO.
func (s *Server) Number(section, field string) int {
	s.t.Helper()
	n, err := strconv.Atoi(s.Info(section, field))
	check(s.t, err)
	return n
}

// KeyMemory returns the memory that the keys matching pattern take.
func (s *Server) KeyMemory(pattern string) (bytes int64) {
	for _, key := range s.Keys(pattern) {
		bytes += s.Admin.MemoryUsage(context.Background(), key, 0).Val()
	}
	return bytes
}

// Client returns a new client with go-redis's defaults.
func (s *Server) Client() *redis.Client { return NewClient(s.t, &redis.Options{Addr: s.Addr}) }

// NewClient returns a client that is closed with t.
func NewClient(t T, options *redis.Options) *redis.Client {
	return closing(t, redis.NewClient(options))
}

func closing[C redis.UniversalClient](t T, client C) C {
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// BreakSaving makes the server answer writes with MISCONF, as a full disk does.
func (s *Server) BreakSaving() {
	s.t.Helper()
	check(s.t, os.MkdirAll(filepath.Join(s.dir, "dump.rdb", "in the way"), 0o700))
	s.Configure("save", "3600 1")
	s.Do("bgsave")
	WaitUntil(s.t, 10*time.Second, func() error {
		if err := s.Admin.Del(context.Background(), "probe").Err(); !redis.HasErrorPrefix(err, "MISCONF") {
			return errors.Join(errors.New("writes are not refused with MISCONF"), err)
		}
		return nil
	})
}
