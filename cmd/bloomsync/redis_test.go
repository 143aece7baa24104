package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func TestOnEveryTopology(t *testing.T) {
	t.Parallel()
	for topology, start := range map[string]func(*testing.T) (server, query string){
		"standalone": func(t *testing.T) (string, string) { return redistest.Start(t).Addr + "/3", "" },
		"Cluster":    func(t *testing.T) (string, string) { return redistest.StartCluster(t, false).Nodes[1].Addr, "" },
		"Sentinel": func(t *testing.T) (string, string) {
			return redistest.StartSentinel(t).Watcher.Addr, "?master_name=" + redistest.MasterName
		},
	} {
		t.Run(topology, func(t *testing.T) {
			if topology != "standalone" {
				expect.SkipIfShort(t, "it runs many processes or waits for timeouts")
			}
			s, keys := newShell(t), lines("key", 20_000)
			server, query := start(t)
			url := func(name string) string { return "redis://" + server + "/" + name + query }
			users := url("all/%7Busers%7D")
			s.ok(keys, "build", users, "-n", "5e6", "--ttl", "1h")
			s.fails("--replace", keys, "build", users)
			s.ok("added", "add", users)
			s.prints(keys+"added\n", keys+"absent\nadded", "test", users)

			s.ok("", "copy", users, "backup")
			s.ok("merged", "build", "more", "-n", "5e6")
			s.ok("", "merge", "more", "backup", url("restored"))
			s.ok("", "merge", url("restored"), "more")
			s.prints("20002\n", keys+"added\nmerged", "test", "-c", "more")
			s.ok("other", "build", "small")
			s.fails("sized for", "", "merge", "small", users)
			s.ok("", "copy", "small", url("restored"), "--replace", "--mirror")
			s.prints("other\n", "other\nmerged", "test", url("restored"))

			var reports []report
			expect.OK(t, json.Unmarshal([]byte(s.ok("", "list", "--json", url(""))), &reports))
			if len(reports) != 2 || reports[0].Filter != "all/{users}" || reports[0].Redis.TTLSeconds < 3000 || !reports[1].Redis.Mirrored ||
				topology == "Cluster" && len(reports[0].Redis.ShardsPerNode) != 3 {
				t.Errorf("%+v", reports)
			}
			s.ok("", "verify", users)
			s.ok("", "delete", users)
			s.fails("not found", "", "delete", users)
			s.fails("not found", "a", "test", users)
			s.fails("not found", "a", "add", users)
		})
	}
}

func TestDedupeAcrossProcesses(t *testing.T) {
	s, keys := newShell(t), lines("key", 100_000)
	url := "redis://" + redistest.Start(t).Addr + "/seen"
	var wg sync.WaitGroup
	results := make([]result, 4)
	for i := range results {
		wg.Go(func() { results[i] = s.run(keys, "dedupe", url, "-n", "10000") })
	}
	wg.Wait()
	var passed []string
	for _, r := range results {
		if passed = append(passed, strings.Fields(r.stdout)...); r.status != 0 {
			t.Errorf("status %d: %s", r.status, r.stderr)
		}
	}
	if slices.Sort(passed); len(passed) != 100_000 || len(slices.Compact(passed)) != 100_000 {
		t.Errorf("%d lines passed", len(passed))
	}
}

func TestDedupeKeepsTheWindowOfAStoredFilter(t *testing.T) {
	s, url := newShell(t), "redis://"+redistest.Start(t).Addr+"/seen"
	s.prints("a\n", "a", "dedupe", url, "--window", "1h")
	s.prints("b\n", "a\nb", "dedupe", url)
	s.fails("another window", "c", "dedupe", url, "--window", "2h")
}

func TestDamageIsReportedAndLookingChangesNothing(t *testing.T) {
	s, server := newShell(t), redistest.Start(t)
	url := "redis://" + server.Addr + "/f"
	s.ok(lines("key", 1000), "build", url)
	shard := server.Keys("bloomsync:f:*")[0]
	server.Do("setrange", shard, 64, make([]byte, 500))
	changes := server.Number("persistence", "rdb_changes_since_last_save")
	s.ok("", "info", url)
	s.ok("", "list", "redis://"+server.Addr)
	if r := s.fails("damaged", "", "verify", url); !strings.Contains(r.stdout, shard+" has lost bits") {
		t.Errorf("%+v", r)
	}
	s.fails("lost bits", "", "copy", url, "backup")
	if s.wantFiles(0); server.Number("persistence", "rdb_changes_since_last_save") != changes {
		t.Error("Redis was written to")
	}
	s.ok("", "delete", url)
}

func TestBenchLeavesNothing(t *testing.T) {
	expect.SkipIfShort(t, "it runs many processes or waits for timeouts")
	s, server := newShell(t), redistest.Start(t)
	if out := s.ok("", "bench", "redis://"+server.Addr, "-n", "20k"); !strings.Contains(out, "Remote.Test ") || !strings.Contains(out, "Shared.Test ") {
		t.Errorf("bench prints %s", out)
	}
	if keys := server.Keys("*"); len(keys) > 0 {
		t.Errorf("bench has left %q", keys)
	}
}

func TestPasswordsWorkAndAreNeverPrinted(t *testing.T) {
	s, addr := newShell(t), redistest.Start(t, `requirepass "hunter/2"`).Addr
	s.fails(passwordVariable, "a", "build", "redis://"+addr+"/f")
	s.ok("a", "build", "redis://:hunter%2F2@"+addr+"/f")
	printed := s.ok("", "info", "--json", "redis://default:hunter%2F2@"+addr+"/f")
	for _, args := range [][]string{
		{"info", "redis://:hunter2@" + addr + "/f"},
		{"info", "redis://:hunter/2@" + addr + "/f"},
		{"info", "redis://localhost:1/hunter@" + addr + "/f"},
		{"info", "redis://:hunter#2@" + addr + "/f"},
		{"info", "redis://:hunter%zz@" + addr + "/f"},
		{"info", "redis:/:hunter2@" + addr + "/f"},
		{"info", "redis//:hunter2@" + addr + "/f"},
		{"info", "app:hunter2@" + addr + "/f"},
		{"info", "hunter2@" + addr + "/f"},
		{"serve", ":hunter2@" + addr},
		{"build", "f", ":hunter2@" + addr + "/f"},
		{"info", "http://:hunter2@" + addr + "/f"},
		{"info", "redis://" + addr + "/f?password=hunter2"},
		{"info", "redis://:hunter2@" + addr},
		{"redis://:hunter\"2@" + addr + "/f"},
		{"build", "f", "redis://:hunter2@" + addr + "/f"},
		{"plan", "--rate=redis://:hunter2@" + addr},
	} {
		r := s.fails("bloomsync: ", "", args...)
		printed += r.stdout + r.stderr
	}
	s.fails("redis://", "", "info", addr+"/f")
	noAuth := redistest.Start(t, `rename-command AUTH ""`, `rename-command HELLO ""`).Addr
	for _, r := range []result{s.fails("unknown command", "", "list", "redis://:hunter2@"+noAuth), s.run("", "help", "redis://:hunter2@"+addr)} {
		printed += r.stdout + r.stderr
	}
	if strings.Contains(printed, "hunter") {
		t.Errorf("a password is in:\n%s", printed)
	}
	s.env = []string{passwordVariable + "=hunter/2"}
	s.prints("a\n", "a", "test", "redis://"+addr+"/f")
}

func (s *shell) info(filter string) (r report) {
	s.t.Helper()
	expect.OK(s.t, json.Unmarshal([]byte(s.ok("", "info", "--json", filter)), &r))
	return r
}

func TestExpireMirrorAndQuiet(t *testing.T) {
	s, server := newShell(t), redistest.Start(t)
	url := "redis://" + server.Addr + "/f"
	s.fails("not found", "", "expire", url, "1h")
	s.fails("not found", "", "mirror", url)
	s.ok("a", "build", url, "-n", "100", "-r", "1e-6")
	s.ok("b", "add", url)
	for text, seconds := range map[string]float64{"7d": 7 * 86400, "90m": 5400, "never": 0} {
		if s.ok("", "expire", url, text); math.Abs(s.info(url).Redis.TTLSeconds-seconds) > 60 {
			t.Errorf("%s gives %+v", text, s.info(url).Redis)
		}
	}
	for _, text := range []string{"0", "0s", "60", "soon"} {
		s.fails("want a time", "", "expire", url, text)
	}
	s.fails("is a file", "", "mirror", "f")
	s.ok("", "mirror", url)
	s.ok("", "mirror", url)
	if !expect.Must(expect.Must(bloomsync.OpenRemote[string](t.Context(), server.Client(), "f")).Test(t.Context(), "b")) {
		t.Error("the mirror lacks a key")
	}
	s.prints("", "absent\na\n", "test", "-q", url)
	if r := s.run("", "test", "-q", url, "-k", "absent"); r != (result{status: 1}) {
		t.Errorf("%+v", r)
	}
}

func TestInfoShowsTheLastScanAndTheReplicas(t *testing.T) {
	s, server := newShell(t), redistest.Start(t)
	url := "redis://" + server.Addr + "/f"
	source := func(_ context.Context, add func(string)) error { add("a"); return nil }
	replica := expect.Must(bloomsync.OpenFrom(t.Context(), server.Client(), "f", source, bloomsync.CreateIfMissing(100, 0.01), bloomsync.Grace(0)))
	defer func() { expect.OK(t, replica.Close(t.Context())) }()
	redistest.WaitUntil(t, 20*time.Second, func() error {
		out := s.ok("", "info", url)
		if !regexp.MustCompile(fmt.Sprintf(`(?s)last scan .* 1 keys in .*replicas +1\n.*process %d: lag`, os.Getpid())).MatchString(out) {
			return errors.New(out)
		}
		return nil
	})
}

func TestAFewKeysDoNotLoadTheFilter(t *testing.T) {
	s, proxy := newShell(t), redistest.Start(t).Proxy()
	url := "redis://" + proxy.Addr + "/f"
	s.ok("Built", "build", url, "-n", "2e7", "--fold-case")
	before := proxy.Replied()
	s.ok("", "add", url, "-k", "Added")
	s.prints("BUILT\nADDED\n", "", "test", url, "-k", "BUILT", "-k", "absent", "-k", "ADDED")
	if read, size := proxy.Replied()-before, int64(s.info(url).Bytes); read > size/20 {
		t.Errorf("they read %d bytes of %d", read, size)
	}
	s.prints("added\n", "added", "test", url)
}
