package compat

import (
	"errors"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/compat/testdata/peer"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func TestFormat2_ReleasesRefuseItAndChangeNothing(t *testing.T) {
	expect.SkipIfShort(t, "it builds the releases")
	t.Parallel()
	for _, release := range []string{firstRelease, secondRelease} {
		t.Run(release, func(t *testing.T) {
			t.Parallel()
			worker, server := buildRelease(t, release), redistest.Start(t)
			config := peer.Config{Addr: server.Addr, Capacity: 1000, Rate: 0.01, Mirror: true}
			live, late := startRelease(t, worker, config), startRelease(t, worker, config)
			live.run("open from", "row")

			f := filtertest.NewFilter([]string{"row"}, 1000, 0.01, bloomsync.XXH3())
			if reply, _ := late.try("read file", []string{string(expect.Must(f.MarshalBinary()))}); !slices.Contains(reply.Matches, bloomsync.ErrVersion.Error()) {
				t.Errorf("reading a file of format 2: %q, expected ErrVersion", reply.Err)
			}
			expect.OK(t, bloomsync.Replace(t.Context(), server.Admin, peer.Name, f))
			readMeta := func() map[string]string { return server.Admin.HGetAll(t.Context(), "bloomsync:{compat}:meta").Val() }
			before := readMeta()
			for _, op := range []string{"test", "add", "claim", "remote test", "remote add", "remote claim"} {
				expect.OK(t, live.checkRefusal(op, bloomsync.ErrVersion))
			}
			for _, op := range []string{"open", "open from", "load", "verify", "save", "replace", "expire", "delete"} {
				expect.OK(t, late.checkRefusal(op, bloomsync.ErrVersion))
			}
			time.Sleep(protocol.RepairPatience + time.Second) // by then a replica with a source replaces a corrupt filter
			if after := readMeta(); !maps.Equal(before, after) {
				t.Errorf("the meta hash has changed from %v to %v", before, after)
			}
			expect.Must(bloomsync.Verify(t.Context(), server.Admin, peer.Name))
		})
	}
}

// A released Remote reads only the shards, which would lack the key.
func TestFormat2_WriterMigratesMirroredFilterBeforeItAppends(t *testing.T) {
	expect.SkipIfShort(t, "it builds a release")
	t.Parallel()
	worker := buildRelease(t, secondRelease)
	for _, op := range []string{"add", "claim", "remote add", "remote claim"} {
		config := peer.Config{Addr: redistest.Start(t).Addr, Capacity: 1000, Rate: 0.01, Mirror: true}
		old, current := startRelease(t, worker, config), startCurrent(t, config)
		old.run("open")
		old.run("remote add", "old")
		current.run("open")
		expect.OK(t, errors.Join(current.checkKeys([]string{"old"}, nil), old.checkKeys([]string{"old"}, nil)))
		current.run(op, "new")
		expect.OK(t, old.checkRefusal("remote test", bloomsync.ErrVersion))
	}
}
