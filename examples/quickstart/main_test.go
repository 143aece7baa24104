package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func wantOutput(t *testing.T, args []string, parts ...string) {
	var out strings.Builder
	expect.OK(t, run(t.Context(), &out, args))
	for _, part := range parts {
		if !strings.Contains(out.String(), part) {
			t.Errorf("%q is not in:\n%s", part, &out)
		}
	}
}

func list(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "keys.txt")
	expect.OK(t, os.WriteFile(path, []byte("\ufeffone\r\n\r\ntwo\r\nthree"), 0o600))
	return path
}

func TestThroughAFile(t *testing.T) {
	wantOutput(t, []string{list(t)}, "of 3 keys", "to a file", "has every key", "appeared in the other")
}

func TestThroughRedis(t *testing.T) {
	wantOutput(t, []string{"redis://" + redistest.Start(t).Addr, list(t)}, "to Redis", "has every key", "appeared in the other")
}
