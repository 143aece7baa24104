package main

import (
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
)

func TestPlan(t *testing.T) {
	s := newShell(t)
	for _, capacity := range []string{"2e9", "2,000,000,000", "2_000_000_000", "2G", "2000M"} {
		s.prints("2,000,000,000 keys in 500 MB (2 bits a key) give a false positive rate of 39.4%\n"+
			"2,000,000,000 keys at a rate of 1% need 2.62 GB (10.5 bits a key)\n", "", "plan", "--capacity", capacity, "--memory", "500MB")
	}
	s.prints(s.ok("", "plan", "-n", "1000", "-r", "0.001"), "", "plan", "-n", "1k", "-r", "0.1%")
	for flag, values := range map[string][]string{"-n": {"0", "1.5", "1,5", "2.000", "-1", "many"}, "-r": {"1", "0", "100%", "NaN", "0,01"}, "-m": {"1,5GB", "5 parsecs"}} {
		for _, value := range values {
			s.fails("want a ", "", "plan", "-n", "10", flag+"="+value)
		}
	}
	s.fails("limit", "", "plan", "-n", "1e14")
	s.fails("--capacity", "", "plan")
}

func TestBuildAddAndTest(t *testing.T) {
	s, keys := newShell(t), lines("key", 100_000)
	s.write("keys.txt", keys)
	s.ok("piped\n", "build", "f", "keys.txt", "-", "--rate", "1e-7")
	s.ok("ignored", "add", "f", "-k", "a,b", "-k", "flagged")
	s.prints(keys, "", "test", "f", "keys.txt")
	s.prints("piped\na,b\n", "piped\nignored\na,b\n", "test", "f")
	s.prints("a\n", "", "test", "-v", "f", "-k", "a", "-k", "flagged")
	s.prints("100000\n", keys+"absent", "test", "-c", "f")
	if r := s.run("absent", "test", "-c", "f"); r != (result{"0\n", "", 1}) {
		t.Errorf("%+v", r)
	}
	var r report
	if expect.OK(t, json.Unmarshal([]byte(s.ok("", "info", "--json", "f")), &r)); r.Capacity != 100_001 || r.Layers != 1 || r.Rate > 1e-7 || r.Keys != "text" {
		t.Errorf("%+v", r)
	}
	if !expect.Must(bloomsync.Read[string](strings.NewReader(s.read("f")))).Test("flagged") {
		t.Error("the library does not find the command's key")
	}
	if r := s.run(keys, "build", "small", "-n", "100", "-m", "1kB"); r.status != 0 || !strings.Contains(r.stderr, "overfull") {
		t.Errorf("%+v", r)
	}
}

func TestMistakesDestroyNothing(t *testing.T) {
	s := newShell(t)
	s.write("keys.txt", "a\nb\n")
	s.ok("", "build", "f", "keys.txt")
	before := s.read("f")
	s.fails("--replace", "c", "build", "f")
	s.fails("no keys", "", "build", "f", "--replace")
	s.fails("--allow-empty", "\n", "build", "f", "--replace", "-n", "10")
	s.fails("missing.txt", "", "build", "f", "--replace", "keys.txt", "missing.txt")
	s.fails("missing.txt", "", "add", "f", "keys.txt", "missing.txt")
	s.fails("not a bloomsync file", "", "build", "--replace", "keys.txt", "f")
	s.fails("not a bloomsync file", "", "delete", "keys.txt")
	s.fails("not a bloomsync file", "", "merge", "f", "keys.txt")
	s.fails("not a bloomsync file", "a", "dedupe", "keys.txt")
	s.fails("no such file", "a", "test", "nothing")
	s.fails("no such file", "a", "build", "folder/f")
	s.fails("usage", "", "copy", "f")
	if s.wantFiles(2); s.read("f") != before || s.read("keys.txt") != "a\nb\n" {
		t.Error("a file has changed")
	}
	s.write("cut", before[:len(before)-1])
	if r := s.fails("damaged", "", "verify", "cut"); !strings.Contains(r.stdout, "cut short") {
		t.Errorf("%+v", r)
	}
	s.ok("", "delete", "cut")
	s.ok("", "build", "f", "--replace", "-n", "10", "--allow-empty")
	s.ok("c", "build", "f", "--replace")
	s.prints("c\n", "a\nc", "test", "f")
	s.wantFiles(2)
}

func TestIntegerFilters(t *testing.T) {
	s := newShell(t)
	s.ok("7\n-3\n18446744073709551614\n", "build", "--integers", "-r", "1e-6", "f")
	s.ok(" 42 \n  \n", "add", "f")
	s.prints("007\n+42\n", "007\n8\n+42\n", "test", "f")
	s.fails(`standard input, line 100002: "4.5" is not`, strings.Repeat("12345\n", 100_000)+"\n4.5\n", "add", "f")
	s.fails(`--key: "x" is not`, "", "test", "f", "-k", "x")
	if f := expect.Must(bloomsync.Read[int32](strings.NewReader(s.read("f")))); !f.Test(-3) || f.Test(12345) {
		t.Error("the library finds other keys")
	}
	s.ok("a", "build", "text")
	s.fails("integer", "", "merge", "text", "f")
}

func TestDedupeRemembersInAFile(t *testing.T) {
	s := newShell(t)
	s.prints("a\nb\n", "a\nb\na\n", "dedupe", "seen", "-n", "10")
	s.prints("c\n"+lines("key", 5000), "b\nc\n"+lines("key", 5000)+"a", "dedupe", "seen")
	s.fails("another window", "", "dedupe", "seen", "--window", "1h")
}

func TestConcurrentAddsToOneFileAllSurvive(t *testing.T) {
	s := newShell(t)
	s.ok("first", "build", "f", "-n", "3e6")
	var wg sync.WaitGroup
	for i := range 6 {
		wg.Go(func() {
			if r := s.run(fmt.Sprint(i), "add", "f"); r.status != 0 {
				t.Errorf("%+v", r)
			}
		})
	}
	wg.Wait()
	s.prints("6\n", "0\n1\n2\n3\n4\n5\n", "test", "-c", "f")
}

func TestASlowPipeIsAnsweredLineByLine(t *testing.T) {
	s := newShell(t)
	s.ok("a\nb\n", "build", "f")
	test := s.converse("test", "f")
	test.exchange("a\n", "a\n")
	test.exchange("absent\nb\nhalf a li", "b\n")
	dedupe := s.converse("dedupe", "--window", "1s")
	dedupe.exchange("a\n", "a\n")
	dedupe.exchange("a\nb\n", "b\n")
	time.Sleep(1500 * time.Millisecond)
	dedupe.exchange("a\n", "a\n")
}

func TestEveryCommandHasAnExampleAndCompletion(t *testing.T) {
	s := newShell(t)
	for _, cmd := range rootCommand().Commands() {
		if !strings.Contains(s.ok("", cmd.Name(), "--help"), "bloomsync "+cmd.Name()+" ") || cmd.Example == "" {
			t.Errorf("%s has no example", cmd.Name())
		}
	}
	if !strings.Contains(s.ok("", "completion", "bash"), "__start_bloomsync") {
		t.Error("there is no completion script")
	}
}

func TestAWindowCanBeGivenInDays(t *testing.T) {
	s := newShell(t)
	s.ok("a", "dedupe", "f", "--window", "7d", "-n", "10")
	s.prints("b\n", "a\nb", "dedupe", "f", "--window", "168h")
	s.fails("7d", "", "dedupe", "--window", "a week")
}

func TestAListInPlaceOfTheFilterIsNamed(t *testing.T) {
	s := newShell(t)
	s.write("list", "a\n")
	s.ok("", "build", "f", "list")
	for _, command := range []string{"add", "test"} {
		s.fails("comes before the lists", "", command, "list", "f")
	}
}
