package integration

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

const frozenAddrVariable, frozenStaleness = "BLOOMSYNC_TEST_FROZEN_ADDR", 300 * time.Millisecond

// lookUpAfterFreeze stops its own process. With one thread, its lookups then run before any timer.
func lookUpAfterFreeze(t *testing.T, addr string) {
	s := openShared(t, redistest.NewClient(t, &redis.Options{Addr: addr}), create, bloomsync.MaxStaleness(frozenStaleness))
	_, _, _ = syscall.RawSyscall(syscall.SYS_TGKILL, uintptr(os.Getpid()), uintptr(syscall.Gettid()), uintptr(syscall.SIGSTOP))
	isFound, errSingle := s.Test("absent")
	found := make([]bool, 1)
	errBatch := s.TestBatch([]string{"absent"}, found)
	for _, err := range []error{errSingle, errBatch, expect.ErrorOf(s.Filter())} {
		if !isFound || !found[0] || !errors.Is(err, bloomsync.ErrStale) {
			t.Errorf("Test = %v, TestBatch = %v, error %v; expected true and ErrStale", isFound, found, err)
		}
	}
}

func TestMaxStaleness_HoldsAfterProcessIsFrozen(t *testing.T) {
	if addr := os.Getenv(frozenAddrVariable); addr != "" {
		lookUpAfterFreeze(t, addr)
		return
	}
	server, _ := startParallelServer(t)
	proxy := server.Proxy()
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	var output strings.Builder
	child.Env, child.Stdout = append(os.Environ(), frozenAddrVariable+"="+proxy.Addr, "GOMAXPROCS=1"), &output
	redistest.DieWithParent(child)
	expect.OK(t, child.Start())
	waitUntil(t, "the process to stop", func() bool {
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", child.Process.Pid))
		return strings.Contains(string(stat), ") T ")
	})
	proxy.Cut() // so that it cannot become current again
	time.Sleep(frozenStaleness)
	expect.OK(t, child.Process.Signal(syscall.SIGCONT))
	if err := child.Wait(); err != nil {
		t.Errorf("%v:\n%s", err, &output)
	}
}
