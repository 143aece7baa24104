package main

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/bloomsync/bloomsync/internal/expect"
)

func (s *shell) expectHash(filter, expected string) {
	s.t.Helper()
	var info report
	expect.OK(s.t, json.Unmarshal([]byte(s.ok("", "info", filter, "--json")), &info))
	if text := s.ok("", "info", filter); info.Hash != expected || !strings.Contains(text, expected+"\n") {
		s.t.Errorf("the hash of %s is %q, expected %q; info prints\n%s", filter, info.Hash, expected, text)
	}
}

func TestHashFlag_SelectsHashOfNewFilter(t *testing.T) {
	onBothStores(t, func(t *testing.T, s *shell, store string) {
		keys := lines("key", 100)
		locate := func(name string) string {
			if isURL(store) {
				return store + "/" + name
			}
			return name + ".bloom"
		}
		s.ok(keys, "build", locate("default"))
		s.expectHash(locate("default"), "metro64")
		s.ok(keys, "build", locate("built"), "--hash", "XXH3")
		s.expectHash(locate("built"), "xxh3-64")
		s.prints(keys, keys, "test", locate("built"))
		s.fails("--hash", "", "merge", locate("default"), locate("built"), "merged.bloom")

		s.prints(keys, keys, "dedupe", locate("seen"), "--hash", "xxh3", "--rate", "1e-15")
		s.expectHash(locate("seen"), "xxh3-128")
		s.prints("", keys, "dedupe", locate("seen"))
		s.prints(keys, keys, "dedupe", locate("stored"))
		s.expectHash(locate("stored"), "metro128")

		s.serve(store, "--hash", "xxh3").wants("BF.ADD added key", "true", "BF.RESERVE reserved 0.01 1000", "OK", "BF.EXISTS added key", "true")
		s.expectHash(locate("added"), "xxh3-64")
		s.expectHash(locate("reserved"), "xxh3-64")
		s.fails("expected metro or xxh3", keys, "build", locate("other"), "--hash", "sha1")
	})
}

func TestReplace_ChecksKeyKindOfFormat2File(t *testing.T) {
	s := newShell(t)
	s.ok("1\n", "build", "list.bloom", "--hash", "xxh3", "--fold-case")
	s.fails("--change-keys", "1\n", "build", "list.bloom", "--replace")
	s.ok("1\n", "build", "list.bloom", "--replace", "--fold-case")
}
