package sim

import (
	"bytes"
	"encoding/json"
	"flag"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/bloomsync/bloomsync/internal/expect"
)

var runMutants = flag.Bool("mutants", false, "build the library without each protection, and expect a schedule to fail")

// mutants each take one protection out of a file under internal.
var mutants = map[string]struct{ file, with, without string }{
	"lost entries are sent again":       {"protocol/settle.go", "\tc.findLostEntries(now)\n", ""},
	"lost layers are kept":              {"protocol/settle.go", "c.isInRedis(old) ||", "true ||"},
	"removed layers are dropped":        {"protocol/settle.go", "|| old.newest < cutoff", "|| cutoff < 0"},
	"stray bits are announced":          {"protocol/settle.go", "\tc.findStrays()\n", ""},
	"a union must keep the rate":        {"protocol/settle.go", "&& old.fitsInto(h)", ""},
	"an undone removal is imposed":      {"protocol/settle.go", "if settled.Cutoff < cutoff {", "if false {"},
	"a tombstone is heeded":             {"protocol/join.go", "if r.wasRemoved(&a.Meta, moment) ||", "if false ||"},
	"an early deadline is recorded":     {"protocol/join.go", "if m.Expiry.Stamp > r.copy.meta.Version.Stamp {", "if false {"},
	"keys of another seed are kept":     {"protocol/join.go", "case c.hasKeysSince(m.Cutoff, now):", "case false:"},
	"a jump of the clock must last":     {"protocol/clock.go", "min(c.offset, c.trusted)", "c.offset"},
	"entries must follow each other":    {"store/log.go", "e.Prev != cursor &&", "false &&"},
	"shards must reach their marks":     {"store/header.go", "case stamp(throughAt) < s.Through, stamp(mergedAt) < s.Merged:", "case stamp(0) == 0:"},
	"an append needs the newest state":  {"store/lua/append.lua", "or m.version ~= version", ""},
	"a restart leads to a scan":         {"protocol/source.go", `return s.HasSource && server.ID != "" &&`, "return false &&"},
	"a scan waits for the grace period": {"protocol/scanning.go", "r.suspectedAt.Add(s.Grace.Wait())", "r.suspectedAt"},
	"a rebuild keeps pinned keys":       {"replica/scan.go", "r.store.ReadPins(ctx, c.carryOver)", "ctx.Err()"},
	"a rebuild keeps recent keys":       {"replica/scan.go", "!how.Grace.Stated", "false"},
	"Once looks again under its lease":  {"once/once.go", "present || err != nil {\n\t\treturn false, false", "!present && err != nil {\n\t\treturn false, false"},
	"Once renews its lease":             {"once/once.go", "r.Store.Lease(ctx, store.Renew, job, owner, LeaseLife)", "ctx.Err()"},
	"a commit needs the newest state":   {"store/lua/commit.lua", "or m.version ~= version", ""},
}

// stagedBy names a test on a real server for each protection that schedules hardly ever need.
var stagedBy = map[string]string{
	"a union must keep the rate":   "TestRepair_MergeWithRefilledFilterAtMostDoublesRate",
	"stray bits are announced":     "TestFailover_BitsOfLostCommitReachOtherReplicas",
	"an undone removal is imposed": "TestFailover_RolledBackRebuildIsReapplied",
}

// tableMutants are the protections that only a schedule with a table needs.
var tableMutants = []string{
	"a restart leads to a scan", "a scan waits for the grace period", "a rebuild keeps pinned keys", "a rebuild keeps recent keys",
}

const integrationDirectory = "../../test/integration"

func TestMutants_ReferencedNamesExist(t *testing.T) {
	for _, protection := range slices.AppendSeq(slices.Clone(tableMutants), maps.Keys(stagedBy)) {
		if _, exists := mutants[protection]; !exists {
			t.Errorf("mutants has no entry %q", protection)
		}
	}
	var source []byte
	for _, path := range expect.Must(filepath.Glob(integrationDirectory + "/*_test.go")) {
		source = append(source, expect.Must(os.ReadFile(path))...)
	}
	for protection, test := range stagedBy {
		if !bytes.Contains(source, []byte("\nfunc "+test+"(")) {
			t.Errorf("mutant %q: no test named %s in %s", protection, test, integrationDirectory)
		}
	}
}

func TestMutantsAreNoticed(t *testing.T) {
	for protection, m := range mutants {
		t.Run(protection, func(t *testing.T) {
			original := expect.Must(filepath.Abs("../" + m.file))
			source := string(expect.Must(os.ReadFile(original)))
			if strings.Count(source, m.with) != 1 {
				t.Fatalf("%s does not have %q once", m.file, m.with)
			}
			if !*runMutants {
				return
			}
			changed, overlay := filepath.Join(t.TempDir(), "changed"), filepath.Join(t.TempDir(), "overlay.json")
			expect.OK(t, os.WriteFile(changed, []byte(strings.Replace(source, m.with, m.without, 1)), 0o600))
			expect.OK(t, os.WriteFile(overlay, expect.Must(json.Marshal(map[string]map[string]string{"Replace": {original: changed}})), 0o600))
			if test := stagedBy[protection]; test != "" {
				out, _ := exec.Command("go", "test", "-overlay", overlay, "-vet", "off", "-run", "^"+test+"$", integrationDirectory).CombinedOutput() // it should fail
				if !strings.Contains(string(out), "--- FAIL: "+test) {
					t.Fatalf("%s has not noticed:\n%s", test, out)
				}
				return
			}
			kind := "Schedules"
			if slices.Contains(tableMutants, protection) {
				kind = "Tables"
			}
			out, _ := exec.Command("go", "test", "-overlay", overlay, "-vet", "off", "-run", kind, "-schedules", "20000", "-for", runFor.String()).CombinedOutput() // it should fail
			found := regexp.MustCompile(`(.*)\n.*replay it with:.* (\d+)`).FindStringSubmatch(string(out))
			if found == nil {
				t.Fatalf("no schedule has noticed:\n%s", out[max(0, len(out)-500):])
			}
			t.Logf("seed %s: %s", found[2], strings.TrimSpace(found[1]))
		})
	}
}
