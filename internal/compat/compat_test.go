package compat

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/compat/testdata/peer"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// exactRate is so low that no test meets a false positive. It takes 128-bit digests, and a rate of 1% takes 64-bit ones.
const exactRate = 1e-10

// upgrade is a release and the current code, which use one filter one after the other.
type upgrade struct {
	t            *testing.T
	server       *redistest.Server
	release      string
	old, current *process
	keys         []string // that the filter must have
}

func TestUpgrade_OpensWhatReleasesStored(t *testing.T) {
	expect.SkipIfShort(t, "it builds the releases")
	t.Parallel()
	for _, release := range []string{firstRelease, secondRelease} {
		t.Run(release, func(t *testing.T) {
			t.Parallel()
			worker := buildRelease(t, release)
			for name, c := range map[string]struct {
				config peer.Config
				run    func(*upgrade)
			}{
				"shards and log":      {peer.Config{Rate: exactRate}, checkShardsAndLog},
				"short digests":       {peer.Config{Rate: 0.01}, checkShardsAndLog},
				"window":              {peer.Config{Rate: exactRate, Window: time.Hour}, checkWindow},
				"TTL":                 {peer.Config{Rate: exactRate, TTL: time.Hour}, checkTTL},
				"source":              {peer.Config{Rate: exactRate}, checkSource},
				"recent keys":         {peer.Config{Rate: exactRate}, checkRecentKeys},
				"rebuild in progress": {peer.Config{Rate: exactRate}, checkRebuildInProgress},
			} {
				for mode, isMirrored := range map[string]bool{"plain": false, "mirrored": true} {
					t.Run(name+"/"+mode, func(t *testing.T) {
						t.Parallel()
						server, config := redistest.Start(t), c.config
						config.Addr, config.Capacity, config.Mirror = server.Addr, 1000, isMirrored
						c.run(&upgrade{t: t, server: server, release: release, old: startRelease(t, worker, config), current: startCurrent(t, config)})
					})
				}
			}
		})
	}
}

// newKeys returns keys that the caller must add.
func (u *upgrade) newKeys(prefix string, count int) []string {
	keys := expect.Named(prefix, count)
	u.keys = append(u.keys, keys...)
	return keys
}

func (u *upgrade) getFormat() string {
	return u.server.Admin.HGet(u.t.Context(), "bloomsync:{compat}:meta", "format").Val()
}

// checkReadsAndWrites opens the filter with the current code, and checks it before and after a write.
func (u *upgrade) checkReadsAndWrites() {
	u.t.Helper()
	absent := expect.Named("absent", 1000)
	u.current.run("open")
	expect.OK(u.t, u.current.checkKeys(u.keys, absent))
	expect.OK(u.t, u.current.addKeys(u.newKeys("after the upgrade", 3000)))
	expect.OK(u.t, u.current.checkKeys(u.keys, absent))
}

func checkShardsAndLog(u *upgrade) {
	u.old.run("open")
	expect.OK(u.t, u.old.addKeys(u.newKeys("checkpointed", 4000)))
	u.old.run("save", u.newKeys("saved", 20)...)
	u.old.run("close")
	u.old.run("open")
	expect.OK(u.t, u.old.addKeys(u.newKeys("logged", 200)))
	u.old.exit()
	info := u.current.run("verify").Info
	if info.Layers < 2 || info.LogEntries == 0 || info.Mirrored != u.old.Mirror || u.getFormat() != "1" {
		u.t.Fatalf("the stored filter is %+v, in format %s", info, u.getFormat())
	}
	u.checkReadsAndWrites()
	if (u.getFormat() == "2") != u.old.Mirror {
		u.t.Errorf("format %s after a write; expected 2 only for a mirrored filter", u.getFormat())
	}
}

func checkWindow(u *upgrade) {
	u.old.run("open")
	expect.OK(u.t, u.old.addKeys(u.newKeys("logged", 200)))
	u.old.exit()
	u.checkReadsAndWrites()
}

func checkTTL(u *upgrade) {
	checkWindow(u)
	for _, key := range slices.Concat(u.server.Keys("bloomsync:compat:*"), u.server.Keys("*}:meta"), u.server.Keys("*}:log")) {
		if ttl := u.server.Admin.PTTL(u.t.Context(), key).Val(); ttl > time.Hour || ttl < 50*time.Minute {
			u.t.Errorf("%s has a TTL of %v, expected about an hour", key, ttl)
		}
	}
}

func checkSource(u *upgrade) {
	getLastScan := func() bloomsync.Scan {
		return expect.Must(bloomsync.Inspect(u.t.Context(), u.server.Admin, peer.Name)).LastScan
	}
	rows := u.newKeys("row", 3000)
	u.old.run("open from", rows...)
	u.old.exit()
	before := getLastScan()
	u.current.run("open from", rows...)
	expect.OK(u.t, u.current.addKeys(u.newKeys("grows the filter", 10_000)))
	expect.OK(u.t, u.current.checkKeys(u.keys, nil))
	// The first release stores no record of a scan, so the upgrade scans once.
	if after := getLastScan(); after.Keys != uint64(len(rows)) || (after == before) != (u.release == secondRelease) {
		u.t.Errorf("the last scan was %+v, and after the upgrade %+v", before, after)
	}
}

// rebuild drops all keys but rows and those that Redis lists as recent.
func (u *upgrade) rebuild(rows []string, opts ...bloomsync.RebuildOption) error {
	s := expect.Must(bloomsync.Open[string](u.t.Context(), u.server.Admin, peer.Name))
	defer func() { expect.OK(u.t, s.Close(u.t.Context())) }()
	return s.Rebuild(u.t.Context(), func(_ context.Context, add func(string)) error {
		for _, key := range rows {
			add(key)
		}
		return nil
	}, opts...)
}

func checkRecentKeys(u *upgrade) {
	if u.release == firstRelease {
		u.t.Skip("it has no list of recent keys")
	}
	u.old.run("open")
	expect.OK(u.t, u.old.addKeys(u.newKeys("uncommitted", 3000)))
	u.old.run("close")
	u.old.exit()
	expect.OK(u.t, u.rebuild(u.newKeys("row", 100)))
	u.checkReadsAndWrites()
}

func checkRebuildInProgress(u *upgrade) {
	u.old.run("open")
	expect.OK(u.t, u.old.addKeys(u.newKeys("before", 500)))
	u.old.run("begin rebuild", u.keys...)
	expect.OK(u.t, u.old.addKeys(u.newKeys("during", 500)))
	u.old.exit()
	u.checkReadsAndWrites()
	redistest.WaitUntil(u.t, 20*time.Second, func() error { return u.rebuild(u.keys[500:], bloomsync.Grace(0)) }) // once the lease has expired
	expect.OK(u.t, u.current.checkKeys(u.keys[500:], u.keys[:500]))
}
