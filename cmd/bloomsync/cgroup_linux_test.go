package main

import (
	"math"
	"testing"
	"testing/fstest"
)

func TestReadCgroupAvailableBytes(t *testing.T) {
	const (
		v1Mount   = "40 36 0:36 / /sys/fs/cgroup/memory rw,relatime shared:9 - cgroup cgroup rw,memory\n"
		v2Mount   = "46 36 0:42 / /sys/fs/cgroup rw,relatime - cgroup2 cgroup2 rw,nsdelegate\n"
		v1NoLimit = "9223372036854771712\n"
	)
	for name, c := range map[string]struct {
		cgroups, mounts string
		files           map[string]string // under /sys/fs/cgroup
		expected        uint64
	}{
		"v1, nested, on a hybrid host": {"5:cpu,cpuacct:/\n4:memory:/a/b\n0::/\n", v2Mount + v1Mount, map[string]string{
			"memory/memory.limit_in_bytes": v1NoLimit, "memory/a/b/memory.limit_in_bytes": "1000\n", "memory/a/b/memory.usage_in_bytes": "100\n",
		}, 900},
		"v1, a sibling uses the parent's limit": {"4:memory:/a/b\n", v1Mount, map[string]string{
			"memory/a/memory.limit_in_bytes": "1000\n", "memory/a/memory.usage_in_bytes": "900\n",
			"memory/a/memory.stat":             "inactive_file 1\ntotal_inactive_file 200\ntotal_active_file 100\n",
			"memory/a/b/memory.limit_in_bytes": v1NoLimit, "memory/a/b/memory.usage_in_bytes": "10\n",
		}, 400},
		"v1, container under a limited pod": {`4:memory:/pod/app\x2d1` + "\n", `40 36 0:36 /pod/app\134x2d1 /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory`, map[string]string{
			"memory/memory.limit_in_bytes": v1NoLimit, "memory/memory.stat": "hierarchical_memory_limit 1000\n", "memory/memory.usage_in_bytes": "700\n",
		}, 300},
		"v2, container shared with the application": {"0::/\n", v2Mount, map[string]string{
			"memory.max": "1000\n", "memory.current": "950\n", "memory.stat": "anon 800\nfile 150\nshmem 50\ninactive_file 70\nactive_file 30\n",
		}, 150},
		"v2, nested": {"0::/a/b\n", v2Mount, map[string]string{
			"a/memory.max": "1000\n", "a/memory.current": "600\n", "a/b/memory.max": "max\n", "a/b/memory.current": "10\n",
		}, 400},
		"v2, over its limit":      {"0::/\n", v2Mount, map[string]string{"memory.max": "1000\n", "memory.current": "1001\n"}, 0},
		"v2, no limit":            {"0::/\n", v2Mount, map[string]string{"memory.max": "max\n", "memory.current": "10\n"}, math.MaxUint64},
		"mount of another cgroup": {"0::/ab\n", "46 36 0:42 /a /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n", map[string]string{"memory.max": "1000\n"}, math.MaxUint64},
		"no cgroups":              {"", "1 1 0:1 / / rw - ext4 /dev/vda rw\n", nil, math.MaxUint64},
	} {
		root := fstest.MapFS{"proc/self/cgroup": {Data: []byte(c.cgroups)}, "proc/self/mountinfo": {Data: []byte(c.mounts)}}
		for file, text := range c.files {
			root["sys/fs/cgroup/"+file] = &fstest.MapFile{Data: []byte(text)}
		}
		if actual := readCgroupAvailableBytes(root); actual != c.expected {
			t.Errorf("%s: %d bytes available, expected %d", name, actual, c.expected)
		}
	}
}
