//go:build !race

package words

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/fault"
)

const childVariable = "BLOOMSYNC_TEST_MEMORY_LIMIT"

func TestNew_ReturnsErrorAtResourceLimit(t *testing.T) {
	if arguments := os.Getenv(childVariable); arguments != "" {
		var resource int
		var arrayBytes, freeBytes uint64
		expect.Must(fmt.Sscan(arguments, &resource, &arrayBytes, &freeBytes))
		allocateUntilRefused(t, resource, arrayBytes, freeBytes)
		return
	}
	for _, resource := range []int{unix.RLIMIT_AS, unix.RLIMIT_DATA} {
		for _, c := range [][2]uint64{{1 << 10, 200 << 20}, {5 << 20, 300 << 20}, {224 << 20, 450 << 20}, {257 << 20, 560 << 20}} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			child := exec.CommandContext(ctx, os.Args[0], "-test.run=^"+t.Name()+"$")
			child.Env = append(os.Environ(), fmt.Sprintf("%s=%d %d %d", childVariable, resource, c[0], c[1]))
			if out, err := child.CombinedOutput(); err != nil {
				t.Errorf("resource %d, arrays of %d bytes, %d bytes free: %v: %.200s", resource, c[0], c[1], err, out)
			}
			cancel()
		}
	}
}

// allocateUntilRefused limits this process to freeBytes more than it uses now.
func allocateUntilRefused(t *testing.T, resource int, arrayBytes, freeBytes uint64) {
	var usedPages uint64
	fields := strings.Fields(string(expect.Must(os.ReadFile("/proc/self/statm"))))
	expect.Must(fmt.Sscan(fields[map[int]int{unix.RLIMIT_AS: 0, unix.RLIMIT_DATA: 5}[resource]], &usedPages))
	limit := usedPages*uint64(os.Getpagesize()) + freeBytes
	expect.OK(t, unix.Setrlimit(resource, &unix.Rlimit{Cur: limit, Max: limit}))

	var arrays []Array
	for {
		array, err := New(arrayBytes)
		if errors.Is(err, fault.ErrTooLarge) && len(arrays) > 0 {
			break
		}
		expect.OK(t, err)
		arrays = append(arrays, array)
	}
	otherAllocation := make([]byte, 16<<20)
	t.Log(len(arrays), cap(arrays[0]), len(otherAllocation[1:]), &otherAllocation[0])
}
