package main

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// readStatusBytes returns a field of /proc/PID/status, such as VmSize.
func readStatusBytes(pid int, field string) uint64 {
	status := expect.Must(os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)))
	return expect.Must(strconv.ParseUint(string(regexp.MustCompile(field + `:\s*(\d+)`).FindSubmatch(status)[1]), 10, 64)) << 10
}

// limitAddressSpace is ulimit -v, relative to the size of a running process, which depends on the machine.
func limitAddressSpace(t *testing.T, pid int, freeBytes uint64) {
	limit := readStatusBytes(pid, "VmSize") + freeBytes
	expect.OK(t, unix.Prlimit(pid, unix.RLIMIT_AS, &unix.Rlimit{Cur: limit, Max: limit}, nil))
}

func TestServe_RequestMemoryStaysWithinLimit(t *testing.T) {
	expect.SkipIfShort(t, "it runs many processes or waits for timeouts")
	encodeBatch := func(command, name string, itemCount int, item string) string {
		return fmt.Sprintf("*%d\r\n$%d\r\n%s\r\n$%d\r\n%s\r\n", itemCount+2, len(command), command, len(name), name) +
			strings.Repeat(fmt.Sprintf("$%d\r\n%s\r\n", len(item), item), itemCount)
	}
	for name, c := range map[string]struct {
		clientCount  int
		buildRequest func() string
	}{
		"lookups":            {14, func() string { return encodeBatch("bf.mexists", "text", 2_000_000, "k") }},
		"lookups with folds": {14, func() string { return encodeBatch("bf.mexists", "folded", 2_000_000, "UPPER") }},
		"large replies":      {1, func() string { return "multi\r\n" + strings.Repeat("info\r\n", 2_000_000) + "exec\r\n" }},
		"transaction":        {1, func() string { return "multi\r\n" + strings.Repeat("bf.exists text k\r\n", 3_000_000) + "exec\r\n" }},
		"inline": {14, func() string {
			return strings.Repeat("bf.mexists text"+strings.Repeat(" "+strings.Repeat("k", 60), 990)+"\r\n", 20)
		}},
		"echo": {14, func() string { return encodeBatch("echo", strings.Repeat("x", 60<<20), 0, "") }},
	} {
		t.Run(name, func(t *testing.T) {
			s := &shell{t: t, dir: t.TempDir()} // not parallel, to bound the test's own memory
			url := "redis://" + redistest.Start(t).Addr
			s.ok("k", "build", url+"/text")
			s.ok("k", "build", url+"/folded", "--fold-case")
			r, request := s.serve(url), c.buildRequest()
			pid := r.process.Process.Pid
			idleBytes := readStatusBytes(pid, "VmRSS")
			limitAddressSpace(t, pid, 700<<20)
			sendRequest := func() (failure string) {
				conn := expect.Must(net.Dial("tcp", r.addr))
				defer func() { _ = conn.Close() }()
				_ = conn.SetDeadline(time.Now().Add(processTimeout))
				go func() { _, _ = io.WriteString(conn, request); _, _ = io.WriteString(conn, "quit\r\n") }()
				slowUntil := time.Now().Add(3 * time.Second)
				for replies, lastLine := bufio.NewReaderSize(conn, 1<<20), ""; ; {
					if replies.Buffered() < 32 && name == "large replies" && time.Now().Before(slowUntil) {
						time.Sleep(10 * time.Millisecond) // slower than the server, so that unread replies fill the budget
					}
					line, err := replies.ReadSlice('\n')
					switch {
					case len(line) == 0 && err != nil && lastLine == "+OK\r\n":
						return ""
					case len(line) == 0 && err != nil:
						return "connection closed: " + err.Error()
					case line[0] == '-':
						return string(line)
					case line[0] == '+':
						lastLine = string(line)
					default:
						lastLine = ""
					}
				}
			}
			var clients sync.WaitGroup
			for range c.clientCount {
				clients.Go(func() {
					if failure := sendRequest(); failure != "" && (c.clientCount == 1 || !strings.HasPrefix(failure, "-OOM")) {
						t.Errorf("one of %d clients got %q", c.clientCount, failure)
					}
				})
			}
			if clients.Wait(); t.Failed() {
				return
			}
			if failure := sendRequest(); failure != "" {
				t.Fatalf("a single client got %q", failure)
			}
			const runtimeBytes = 32 << 20 // heap metadata, stacks and each connection's own buffers
			peakBytes := readStatusBytes(pid, "VmHWM") - idleBytes
			if t.Logf("peak: %d MiB", peakBytes>>20); peakBytes > 256<<20+runtimeBytes {
				t.Error("expected at most 256 MiB for requests and replies")
			}
		})
	}
}

func TestDedupe_StopsWhenFilterCannotGrow(t *testing.T) {
	expect.SkipIfShort(t, "it runs many processes or waits for timeouts")
	s := newShell(t)
	dedupe := s.command("dedupe", "-r", "1e-15") // more bytes for each line, so fewer lines
	var stderr strings.Builder
	dedupe.Stderr = &stderr
	input, output := bufio.NewWriter(expect.Must(dedupe.StdinPipe())), bufio.NewScanner(expect.Must(dedupe.StdoutPipe()))
	expect.OK(t, dedupe.Start())
	go func() {
		var err error
		for line, i := []byte(nil), int64(0); err == nil && i < 40e6; i++ {
			line = append(strconv.AppendInt(line[:0], i, 10), '\n')
			_, err = input.Write(line)
		}
	}()
	lineCount := 0
	for ; output.Scan(); lineCount++ {
		if lineCount == 0 {
			limitAddressSpace(t, dedupe.Process.Pid, 300<<20)
		}
		if output.Text() != strconv.Itoa(lineCount) {
			t.Fatalf("line %d was dropped", lineCount)
		}
	}
	if _ = dedupe.Wait(); dedupe.ProcessState.ExitCode() != 2 || !strings.HasPrefix(stderr.String(), "bloomsync: dedupe: filter is full") {
		t.Errorf("after %d lines: %v, %.300s", lineCount, dedupe.ProcessState, stderr.String())
	}
}
