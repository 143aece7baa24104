package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// program is the real command, built once.
var program string

func TestMain(m *testing.M) {
	dir := expect.Must(os.MkdirTemp("", "bloomsync-command"))
	program = filepath.Join(dir, "bloomsync.exe")
	// Without symbols it links faster. It never has the race detector, which cannot start under a ulimit.
	out, err := exec.Command("go", "build", "-race=false", "-ldflags=-s -w", "-o", program, ".").CombinedOutput()
	code := 1
	if err == nil {
		code = m.Run()
	}
	fmt.Print(string(out))
	_ = os.RemoveAll(dir)
	os.Exit(code)
}

// shell runs commands in a folder of its own.
type shell struct {
	t   *testing.T
	dir string
	env []string
}

func newShell(t *testing.T) *shell {
	t.Parallel()
	return &shell{t: t, dir: t.TempDir()}
}

const processTimeout = 2 * time.Minute

// newProcess returns a command that is killed when the test ends. After processTimeout it is killed and fails the test.
func (s *shell) newProcess(name string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(s.t.Context(), processTimeout)
	s.t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Dir, cmd.Env = s.dir, append(os.Environ(), s.env...)
	cmd.WaitDelay = 10 * time.Second // a child process can keep the pipes open
	cmd.Cancel = func() error {
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			s.t.Errorf("%.200q: timeout after %v", args, processTimeout)
		}
		return cmd.Process.Kill()
	}
	redistest.DieWithParent(cmd)
	return cmd
}

func (s *shell) command(args ...string) *exec.Cmd { return s.newProcess(program, args...) }

type result struct {
	stdout, stderr string
	status         int
}

func (s *shell) run(stdin string, args ...string) result {
	var stdout, stderr bytes.Buffer
	cmd := s.command(args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	_ = cmd.Run() // the status says what happened
	return result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// ok returns the output of a command that must succeed without a message.
func (s *shell) ok(stdin string, args ...string) string {
	s.t.Helper()
	r := s.run(stdin, args...)
	if r.status != 0 || r.stderr != "" {
		s.t.Fatalf("%q: status %d: %s", args, r.status, r.stderr)
	}
	return r.stdout
}

func (s *shell) prints(want, stdin string, args ...string) {
	s.t.Helper()
	if got := s.ok(stdin, args...); got != want {
		s.t.Fatalf("%q prints %.200q, want %.200q", args, got, want)
	}
}

func (s *shell) fails(message, stdin string, args ...string) result {
	s.t.Helper()
	r := s.run(stdin, args...)
	if r.status != 2 || !strings.Contains(r.stderr, message) {
		s.t.Fatalf("%q: status %d and %q, want 2 and %q", args, r.status, r.stderr, message)
	}
	return r
}

func (s *shell) write(name, content string) {
	expect.OK(s.t, os.WriteFile(filepath.Join(s.dir, name), []byte(content), 0o600))
}

func (s *shell) read(name string) string {
	return string(expect.Must(os.ReadFile(filepath.Join(s.dir, name))))
}

func (s *shell) wantFiles(n int) {
	s.t.Helper()
	if entries := expect.Must(os.ReadDir(s.dir)); len(entries) != n {
		s.t.Fatalf("the folder holds %v", entries)
	}
}

func lines(prefix string, n int) string { return strings.Join(expect.Named(prefix, n), "\n") + "\n" }

// conversation is a command on a slow pipe.
type conversation struct {
	*exec.Cmd
	t   *testing.T
	in  io.WriteCloser
	out *bufio.Reader
}

func (s *shell) converse(args ...string) *conversation {
	cmd := s.command(args...)
	c := &conversation{cmd, s.t, expect.Must(cmd.StdinPipe()), bufio.NewReader(expect.Must(cmd.StdoutPipe()))}
	expect.OK(s.t, cmd.Start())
	s.t.Cleanup(func() { _ = cmd.Wait() })
	return c
}

func (c *conversation) exchange(say, want string) {
	c.t.Helper()
	expect.Must(io.WriteString(c.in, say))
	if got, err := c.out.ReadString('\n'); got != want {
		c.t.Fatalf("after %q got %q, %v", say, got, err)
	}
}
