//go:build unix

package main

import (
	"bufio"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// script returns all that a shell script prints. In it, $0 is the command.
func (s *shell) script(text string) string {
	out, _ := s.newProcess("sh", "-c", text, program).CombinedOutput()
	return string(out)
}

func TestDedupeSavesOnASignal(t *testing.T) {
	s := newShell(t)
	for _, signal := range []os.Signal{os.Interrupt, syscall.SIGTERM} {
		line, dedupe := signal.String()+"\n", s.converse("dedupe", "f")
		dedupe.exchange(line, line)
		for range 20 { // as timeout(1) does, if only twice
			_ = dedupe.Process.Signal(signal)
			time.Sleep(100 * time.Microsecond)
		}
		if _ = dedupe.Wait(); dedupe.ProcessState.ExitCode() != 130 {
			t.Errorf("%v gives %v", signal, dedupe.ProcessState)
		}
		s.prints("", line, "dedupe", "f")
	}
	s.wantFiles(1)
}

func TestDedupeSavesWhileItRunsAndTheNextCommandClearsUp(t *testing.T) {
	expect.SkipIfShort(t, "it runs many processes or waits for timeouts")
	s := newShell(t)
	dedupe := s.converse("dedupe", "f")
	dedupe.exchange("a\n", "a\n")
	redistest.WaitUntil(t, 25*time.Second, func() error { return expect.ErrorOf(os.Stat(filepath.Join(s.dir, "f"))) })
	expect.OK(t, dedupe.Process.Kill())
	_ = dedupe.Wait()
	s.write(scratchName("f")+partialSuffix, "as if it was killed while writing")
	s.wantFiles(3)
	s.ok("b", "build", "other")
	s.wantFiles(2)
	s.prints("b\n", "a\nb\n", "dedupe", "f")
}

func TestDedupeRemembersOnlyWhatItHasPrinted(t *testing.T) {
	s, keys := newShell(t), lines("key", 200_000)
	s.write("keys.txt", keys)
	if out := s.script(`"$0" dedupe f < keys.txt > /dev/full`); !strings.Contains(out, "no space") && runtime.GOOS == "linux" {
		t.Errorf("a full disk gives %q", out)
	}
	if out := s.script(`{ "$0" dedupe f < keys.txt; echo $? >&2; } | head -n 1 > /dev/null`); out != "141\n" {
		t.Errorf("a closed pipe gives %q", out)
	}
	rest := s.ok(keys, "dedupe", "f")
	if !strings.HasSuffix(keys, rest) || len(rest) == len(keys) || len(rest) < len(keys)-1<<20 {
		t.Errorf("of %d bytes, %d were left for the next run", len(keys), len(rest))
	}
}

func TestDedupeSavesThoughItsReaderHasStalled(t *testing.T) {
	s, keys := newShell(t), lines("key", 200_000)
	s.write("keys.txt", keys)
	dedupe := s.command("dedupe", "f")
	dedupe.Stdin = expect.Must(os.Open(filepath.Join(s.dir, "keys.txt")))
	out := bufio.NewReader(expect.Must(dedupe.StdoutPipe()))
	expect.OK(t, dedupe.Start())
	printed := make([]byte, 100_000) // into a block that the pipe cannot hold
	expect.Must(io.ReadFull(out, printed))
	expect.OK(t, dedupe.Process.Signal(syscall.SIGTERM))
	expect.Must(dedupe.Process.Wait())
	printed = append(printed, expect.Must(io.ReadAll(out))...)
	s.prints(keys[len(printed):], keys, "dedupe", "f")
}

func TestDedupeWithRedisPrintsWhatItHasClaimedBeforeItStops(t *testing.T) {
	expect.SkipIfShort(t, "it runs many processes or waits for timeouts")
	s, proxy, keys := newShell(t), redistest.Start(t).Proxy(), lines("key", 300_000)
	url := "redis://" + proxy.Addr + "/seen"
	s.write("keys.txt", keys)
	proxy.Slow(5 * time.Millisecond)
	dedupe := s.command("dedupe", url)
	dedupe.Stdin = expect.Must(os.Open(filepath.Join(s.dir, "keys.txt")))
	out := bufio.NewReader(expect.Must(dedupe.StdoutPipe()))
	expect.OK(t, dedupe.Start())
	printed := make([]byte, 300_000) // past the first block
	expect.Must(io.ReadFull(out, printed))
	time.AfterFunc(20*time.Millisecond, func() { _ = dedupe.Process.Signal(syscall.SIGTERM) })
	printed = append(printed, expect.Must(io.ReadAll(out))...)
	_ = dedupe.Wait()
	proxy.Slow(0)
	s.prints(keys[len(printed):], keys, "dedupe", url)
}

func TestAFileKeepsItsOwner(t *testing.T) {
	s := newShell(t)
	s.ok("a", "build", "f")
	if os.Chown(filepath.Join(s.dir, "f"), 1234, 5678) != nil {
		t.Skip("it takes root")
	}
	s.ok("b", "add", "f")
	if owner := expect.Must(os.Stat(filepath.Join(s.dir, "f"))).Sys().(*syscall.Stat_t); owner.Uid != 1234 || owner.Gid != 5678 {
		t.Errorf("it belongs to %d:%d", owner.Uid, owner.Gid)
	}
}

func TestFailedWritesLeaveTheOldFileWhole(t *testing.T) {
	s := newShell(t)
	s.ok("old", "dedupe", "f")
	s.write("keys.txt", lines("key", 1000))
	before := s.read("f")
	if out := s.script(`trap "" XFSZ; ulimit -f 100; "$0" add f keys.txt`); out != "bloomsync: write f: file too large\n" {
		t.Errorf("it prints %q", out)
	}
	expect.OK(t, os.Chmod(filepath.Join(s.dir, "f"), 0o444))
	for _, args := range [][]string{{"add", "f"}, {"dedupe", "f"}, {"build", "--replace", "f"}, {"merge", "f", "f"}, {"delete", "f"}} {
		s.fails("read-only", "new", args...)
	}
	if s.wantFiles(2); s.read("f") != before {
		t.Error("the file has changed")
	}
}

func TestAFilterLargerThanMemoryIsRefusedFirst(t *testing.T) {
	if runtime.GOOS != "linux" || strconv.IntSize < 64 {
		t.Skip("the free memory is known only on Linux")
	}
	s := newShell(t)
	for _, command := range []string{"build f -n 2e9", "dedupe -n 2e9"} {
		if out := s.script(`ulimit -v 2500000; echo a | "$0" ` + command); !strings.Contains(out, "insufficient memory: filter requires") {
			t.Errorf("%s prints %.300q", command, out)
		}
	}
	s.wantFiles(0)
}

func TestReplaceKeepsTheKindOfKeyAndRefusesItself(t *testing.T) {
	s, server := newShell(t), redistest.Start(t)
	url := "redis://" + server.Addr + "/f"
	s.ok("text", "build", "words")
	for _, filter := range []string{url, "f"} {
		s.ok("1", "build", filter, "--integers")
		s.fails("--change-keys", "2", "build", filter, "--replace")
		s.fails("--change-keys", "", "copy", "words", filter, "--replace")
		s.prints("01\n", "01", "test", filter)
		s.ok("", "copy", "words", filter, "--replace", "--change-keys")
		s.fails("--change-keys", "2", "build", filter, "--replace", "--integers")
	}
	expect.OK(t, os.Symlink("f", filepath.Join(s.dir, "link")))
	s.fails("same filter", "", "copy", "./f", "link", "--replace")
	for _, other := range []string{url, "redis://" + server.Addr + "/0/%66", "redis://" + server.Proxy().Addr + "/f"} {
		s.fails("same filter", "", "copy", url, other, "--replace")
	}
	s.ok("", "copy", url, "redis://"+server.Addr+"/1/f", "--replace")
	if keys := server.Keys("*same*"); len(keys) > 0 {
		t.Errorf("%q are left", keys)
	}
}

func TestCopyDoesNotReplaceAFilterWithAnEmptyOne(t *testing.T) {
	s := newShell(t)
	s.ok("", "build", "empty", "-n", "10")
	for _, filter := range []string{"redis://" + redistest.Start(t).Addr + "/f", "f"} {
		s.ok("a", "build", filter)
		s.fails("--allow-empty", "", "copy", "empty", filter, "--replace")
		s.prints("a\n", "a", "test", filter)
		s.ok("", "copy", "empty", filter, "--replace", "--allow-empty")
		s.prints("a\n", "a", "test", "-v", filter)
	}
	s.ok("a", "build", "sparse", "-n", "1e7")
	s.ok("", "copy", "sparse", "f", "--replace")
}

func TestDedupe_StopsInsteadOfDroppingLinesFromFullFilter(t *testing.T) {
	s, keys := newShell(t), lines("key", 100_000)
	for _, filter := range []string{"f", "redis://" + redistest.Start(t).Addr + "/f"} {
		s.ok("first", "build", filter, "-n", "1000", "-m", "8kB")
		if r := s.fails("filter is full", keys, "dedupe", filter); r.stdout == "" || !strings.HasPrefix(keys, r.stdout) {
			t.Errorf("%s: the %d bytes of output are not a prefix of the input", filter, len(r.stdout))
		}
		if r := s.fails("filter is full", "new", "dedupe", filter); r.stdout != "" {
			t.Errorf("%s: the second run printed %q", filter, r.stdout)
		}
	}
}
