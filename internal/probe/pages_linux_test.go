package probe

import (
	"os"
	"runtime"
	"runtime/debug"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// mapWithGuardPages returns memory, in whole pages, with an unreadable page on each side.
func mapWithGuardPages(t *testing.T, n int) []byte {
	page := os.Getpagesize()
	readable := (n + page - 1) / page * page
	memory, err := unix.Mmap(-1, 0, readable+2*page, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(memory) })
	if err := unix.Mprotect(memory[page:][:readable], unix.PROT_READ|unix.PROT_WRITE); err != nil {
		t.Fatal(err)
	}
	return memory[page:][:readable]
}

func TestHashKernels_ReadOnlyPagesOfKey(t *testing.T) {
	page := mapWithGuardPages(t, 1)
	copy(page, randomBytes(6, len(page)))
	forEachKernelSet(t, func(t *testing.T) {
		for n := range testedLengths {
			var keys [][]byte
			for gap := range 34 {
				keys = append(keys, page[len(page)-n-gap:][:n], page[gap:][:n], page[len(page)-gap:])
			}
			assertLibraryDigests(t, uint64(n), keys)
		}
		for _, flat := range [][]byte{page[:20*32], page[len(page)-20*32:]} {
			assertArrayDigests[[16]byte](t, flat)
			assertArrayDigests[[20]byte](t, flat)
			assertArrayDigests[[32]byte](t, flat)
		}
	})
}

// newFaultingKey returns a key of n bytes whose last byte cannot be read.
func newFaultingKey(t *testing.T, n int) string {
	memory := mapWithGuardPages(t, n)
	return unsafe.String(&memory[len(memory)+1-n], n)
}

// findFaultingFrame returns the function in which run reads the end of a key of newFaultingKey.
func findFaultingFrame(run func()) (reader runtime.Frame) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() == nil {
			return
		}
		callers := make([]uintptr, 32)
		frames := runtime.CallersFrames(callers[:runtime.Callers(2, callers)])
		for more := true; more && (reader.Function == "" || strings.HasPrefix(reader.Function, "runtime.")); {
			reader, more = frames.Next()
		}
	}()
	run()
	return reader
}

// The scheduler can interrupt Go but not assembly, whether ours or go-metro's.
func TestHashKernels_LongKeyIsHashedInGo(t *testing.T) {
	for _, hash := range []Hash{metro64Hash, metro128Hash} {
		for _, n := range []int{maxKernelKey + 1, 16 << 20} {
			key := newFaultingKey(t, n)
			pointer, batch := unsafe.Pointer(&key), KeysOf(stringKey, append(make([]string, 20), key, "after"))
			c := newCurrent(Hasher{1, hash}, manyLengths, newTestTable(Geometry{1, 16, 1, 8}))
			v := c.Load()
			for name, call := range map[string]func(){
				"String":   func() { v.Hasher.HashString(key) },
				"Key":      func() { v.Hasher.HashKey(stringKey, pointer) },
				"Append":   func() { v.Hasher.Append(nil, batch) },
				"Digest":   func() { v.Digest(stringKey, pointer) },
				"TestKeys": func() { v.TestKeys(batch, make([]bool, batch.Len)) },
				"AddKey":   func() { addKey(v, stringKey, pointer) },
				"TestKey":  func() { testKey(c.Load(), stringKey, pointer) },
			} {
				if reader := findFaultingFrame(call); !strings.HasSuffix(reader.File, ".go") {
					t.Errorf("hash %v, %s: a key of %d bytes is read by %q", hash, name, n, reader.Function)
				}
			}
		}
	}
}

func TestHashKernels_ResumeAfterLongKey(t *testing.T) {
	if !isAccelerated() {
		t.Skip("no assembly in use")
	}
	keys := make([]string, 2*maxKeysPerCall)
	keys[0], keys[maxKeysPerCall+9] = strings.Repeat("x", maxKernelKey+1), newFaultingKey(t, maxKernelKey)
	if reader := findFaultingFrame(func() { Hasher{1, metro64Hash}.Append(nil, KeysOf(stringKey, keys)) }); !strings.Contains(reader.Function, "metro64AVX") {
		t.Errorf("a key after a long one is read by %q", reader.Function)
	}
}
