// Package expect has the few assertions that all tests share.
package expect

import (
	"errors"
	"flag"
	"os"
	"path/filepath"
	"strconv"
	"testing"
)

// Must is for calls whose failure no test expects.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// ErrorOf drops a call's value.
func ErrorOf[T any](_ T, err error) error { return err }

// OK ends the test if err is not nil.
func OK(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Error ends the test unless err matches want.
func Error(t testing.TB, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
}

// Named returns n near-identical keys.
func Named(prefix string, n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = prefix + ":" + strconv.Itoa(i)
	}
	return keys
}

// CountTrue counts the true answers.
func CountTrue(answers []bool) (n int) {
	for _, answer := range answers {
		if answer {
			n++
		}
	}
	return n
}

// Scaled returns n, or n/10 under the race detector, which makes each atomic
// operation about a hundred times slower.
func Scaled(n int) int {
	if RaceEnabled {
		return n / 10
	}
	return n
}

// SkipIfShort skips a slow test under -short, as in `make test`. `make test-all` runs it.
func SkipIfShort(t testing.TB, reason string) {
	t.Helper()
	if testing.Short() {
		t.Skip("skipped with -short: " + reason)
	}
}

// Printed returns what examples write to standard output. The test must not be parallel.
func Printed(t testing.TB, examples ...func()) string {
	path, stdout := filepath.Join(t.TempDir(), "stdout"), os.Stdout
	os.Stdout = Must(os.Create(path))
	defer func() {
		OK(t, os.Stdout.Close())
		os.Stdout = stdout
	}()
	for _, example := range examples {
		example()
	}
	return string(Must(os.ReadFile(path)))
}

var update = flag.Bool("update", false, "write golden files that do not exist yet")

// Golden returns a file in testdata. Released ones never change: every later
// release must open them.
func Golden(t testing.TB, name string, create func() []byte) []byte {
	path := filepath.Join("testdata", name)
	if _, err := os.Stat(path); err != nil && *update {
		OK(t, os.WriteFile(path, create(), 0o644))
	}
	return Must(os.ReadFile(path))
}
