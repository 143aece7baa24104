package words

import (
	"fmt"
	"math"
	"os"
	"runtime"
	"runtime/metrics"

	"golang.org/x/sys/unix"
)

const (
	// arenaBytes is the unit in which the Go heap reserves address space.
	arenaBytes = 64 << 20
	// runtimeHeadroom is for what lies outside the heap: thread stacks and the runtime's own tables.
	runtimeHeadroom = 32 << 20
	// heapHeadroom is for the program's other allocations.
	heapHeadroom = 32 << 20
	// mallocArenaBytes is the address space that glibc reserves for a new thread, in a program with cgo.
	mallocArenaBytes = 64 << 20
)

// checkAvailable returns an error unless the heap can grow by bytes and leave the process room to run.
func checkAvailable(bytes uint64) error {
	bytes += bytes / 256 // the heap's metadata
	err := checkResourceLimits(bytes + heapHeadroom)
	if err != nil && checkResourceLimits(bytes) == nil && countIdleHeapBytes() >= 2*heapHeadroom {
		// Idle heap can serve small objects. It may be too fragmented for the array itself.
		err = nil
	}
	if err != nil {
		return err
	}
	// Only a trial shows what the kernel's overcommit policy allows.
	trial, err := unix.Mmap(-1, 0, int(bytes+runtimeHeadroom), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	return unix.Munmap(trial)
}

// checkResourceLimits uses no trial mapping: one that nearly reached a limit could make another thread's allocation fail.
func checkResourceLimits(heapBytes uint64) error {
	addressLimit, dataLimit := getResourceLimit(unix.RLIMIT_AS), getResourceLimit(unix.RLIMIT_DATA)
	if min(addressLimit, dataLimit) >= math.MaxInt64 {
		return nil
	}
	dataBytes := heapBytes + runtimeHeadroom
	addressBytes := (heapBytes+arenaBytes-1)/arenaBytes*arenaBytes + mallocArenaBytes + runtimeHeadroom
	var totalPages, dataPages, unused uint64
	statm, _ := os.ReadFile("/proc/self/statm") // without /proc the counts stay 0, and the trial decides
	_, _ = fmt.Sscan(string(statm), &totalPages, &unused, &unused, &unused, &unused, &dataPages)
	switch pageBytes := uint64(os.Getpagesize()); {
	case totalPages*pageBytes+addressBytes > addressLimit:
		return fmt.Errorf("RLIMIT_AS (ulimit -v) is %d bytes, %d required", addressLimit, totalPages*pageBytes+addressBytes)
	case dataPages*pageBytes+dataBytes > dataLimit:
		return fmt.Errorf("RLIMIT_DATA (ulimit -d) is %d bytes, %d required", dataLimit, dataPages*pageBytes+dataBytes)
	}
	return nil
}

func getResourceLimit(resource int) uint64 {
	var limit unix.Rlimit
	if unix.Getrlimit(resource, &limit) != nil {
		return math.MaxUint64
	}
	return limit.Cur
}

// countIdleHeapBytes collects garbage, and returns the heap's address space that then holds no objects.
func countIdleHeapBytes() uint64 {
	runtime.GC()
	samples := []metrics.Sample{{Name: "/memory/classes/heap/free:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
	metrics.Read(samples)
	return samples[0].Value.Uint64() + samples[1].Value.Uint64()
}
