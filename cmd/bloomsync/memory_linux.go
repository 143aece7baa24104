package main

import (
	"io/fs"
	"math"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// availableMemory is the least that the machine, the process's cgroups and ulimit leave.
func availableMemory() (bytes uint64, known bool) {
	root := os.DirFS("/")
	bytes = readCgroupAvailableBytes(root)
	meminfo := readText(root, "proc/meminfo")
	if free, ok := parseField(meminfo, "MemAvailable:"); ok {
		swap, _ := parseField(meminfo, "SwapFree:")
		bytes = min(bytes, (free+swap)<<10)
	}
	status := readText(root, "proc/self/status")
	for resource, field := range map[int]string{unix.RLIMIT_AS: "VmSize:", unix.RLIMIT_DATA: "VmData:"} {
		var limit unix.Rlimit
		if unix.Getrlimit(resource, &limit) == nil {
			usedKiB, _ := parseField(status, field)
			bytes = min(bytes, limit.Cur-min(limit.Cur, usedKiB<<10+128<<20)) // Go reserves addresses 64 MiB at a time
		}
	}
	return bytes, bytes < math.MaxInt64/2 // cgroup v1 writes "no limit" as a number near MaxInt64
}

// readText returns "" for a file that cannot be read.
func readText(root fs.FS, name string) string {
	text, _ := fs.ReadFile(root, name)
	return string(text)
}

// parseField returns the number after name, in text that has one field on each line.
func parseField(text, name string) (value uint64, ok bool) {
	for line := range strings.Lines(text) {
		if rest, found := strings.CutPrefix(line, name); found && strings.TrimLeft(rest, " \t") != rest {
			return parseNumber(rest)
		}
	}
	return 0, false
}

func parseNumber(text string) (value uint64, ok bool) {
	number, _, _ := strings.Cut(strings.TrimSpace(text), " ")
	value, err := strconv.ParseUint(number, 10, 64)
	return value, err == nil
}
