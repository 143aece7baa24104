package main

import (
	"io/fs"
	"math"
	"path"
	"slices"
	"strings"
)

// cgroupFormat names the files and the fields of memory.stat in one version of cgroups.
type cgroupFormat struct {
	limitFile, usageFile string
	// reclaimableFields count memory that the kernel frees before it enforces the limit.
	reclaimableFields []string
}

var (
	cgroupV1 = cgroupFormat{"memory.limit_in_bytes", "memory.usage_in_bytes", []string{"total_active_file", "total_inactive_file"}}
	cgroupV2 = cgroupFormat{"memory.max", "memory.current", []string{"active_file", "inactive_file", "slab_reclaimable"}}
)

// readCgroupAvailableBytes returns the least that the process's cgroup and its ancestors leave, or MaxUint64.
// It subtracts each cgroup's usage and not the process's: an application can share the container.
func readCgroupAvailableBytes(root fs.FS) uint64 {
	available := uint64(math.MaxUint64)
	format, cgroupPath := findMemoryCgroup(root)
	// proc_pid_mountinfo(5): ID PARENT DEVICE ROOT MOUNT_POINT OPTIONS... - TYPE SOURCE SUPER_OPTIONS
	for line := range strings.Lines(readText(root, "proc/self/mountinfo")) {
		before, after, _ := strings.Cut(line, " - ")
		mount, filesystem := strings.Fields(before), strings.Fields(after)
		if len(mount) < 5 || len(filesystem) < 3 || format != getMountFormat(filesystem[0], filesystem[2]) || format == nil {
			continue
		}
		// Without a cgroup namespace, a container's mount starts at its own cgroup.
		relative, isInside := strings.CutPrefix(cgroupPath+"/", strings.TrimSuffix(mountEscapes.Replace(mount[3]), "/")+"/")
		if !isInside || strings.HasPrefix(relative, "../") {
			continue
		}
		for directory := path.Clean("/" + relative); ; directory = path.Dir(directory) {
			available = min(available, format.readAvailableBytes(root, path.Join(".", mountEscapes.Replace(mount[4]), directory)))
			if directory == "/" {
				break
			}
		}
	}
	return available
}

var mountEscapes = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)

func hasMemoryController(list string) bool {
	return slices.Contains(strings.Split(list, ","), "memory")
}

// findMemoryCgroup prefers version 1: on a host with both, the memory controller is then not in version 2.
func findMemoryCgroup(root fs.FS) (format *cgroupFormat, cgroupPath string) {
	for line := range strings.Lines(readText(root, "proc/self/cgroup")) {
		switch fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3); {
		case len(fields) < 3:
		case hasMemoryController(fields[1]):
			return &cgroupV1, fields[2]
		case fields[0] == "0":
			format, cgroupPath = &cgroupV2, fields[2]
		}
	}
	return format, cgroupPath
}

// getMountFormat returns nil for a mount that cannot have the memory controller.
func getMountFormat(filesystemType, superOptions string) *cgroupFormat {
	switch {
	case filesystemType == "cgroup2":
		return &cgroupV2
	case filesystemType == "cgroup" && hasMemoryController(superOptions):
		return &cgroupV1
	}
	return nil
}

func (f *cgroupFormat) readAvailableBytes(root fs.FS, directory string) uint64 {
	limit, hasLimit := parseNumber(readText(root, path.Join(directory, f.limitFile)))
	if !hasLimit {
		return math.MaxUint64
	}
	stat := readText(root, path.Join(directory, "memory.stat"))
	if inherited, ok := parseField(stat, "hierarchical_memory_limit"); ok { // version 1; it covers ancestors outside the mount
		limit = min(limit, inherited)
	}
	usage, _ := parseNumber(readText(root, path.Join(directory, f.usageFile)))
	for _, field := range f.reclaimableFields {
		reclaimable, _ := parseField(stat, field)
		usage -= min(usage, reclaimable)
	}
	return limit - min(limit, usage)
}
