package store

import (
	"encoding/json"
	"errors"
	"reflect"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/words"
)

const sampleID = "0123456789abcdef"

func sampleState(window time.Duration) protocol.State {
	spec := expect.Must(layer.Request{Capacity: 20, Rate: 0.01, Window: window}.ForRate())
	return protocol.State{Spec: spec, Layers: []protocol.Layer{{ID: sampleID, Shape: spec.FirstShape(time.UnixMilli(5000)), Born: 5, Through: 7, Merged: 6}}}
}

func encode(s protocol.State) string { return string(expect.Must(json.Marshal(s))) }

// exercise does with a parsed state what readers do before they touch a shard.
func exercise(t *testing.T, m protocol.Meta) {
	if m.Deleted {
		return
	}
	again, err := protocol.ParseState(encode(m.State), m.Version)
	if err != nil || !reflect.DeepEqual(again, m.State) {
		t.Fatalf("%+v comes back as %+v, %v", m.State, again, err)
	}
	now := new(protocol.Clock).At(time.UnixMilli(1000))
	m.Room(m.Top().Limit(), m.Written, now)
	m.Spec.ModelStats(protocol.ShapesOf(m.Live(now)), make([]float64, len(m.Layers)))
	if header := new(Filter).Shards(m.Spec.Hasher, m.Top()).header(0, Marks{}); len(header) != headerBytes || m.CheckpointBytes() <= 0 {
		t.Fatalf("%+v gives a header of %d bytes", m.State, len(header))
	}
}

func FuzzMeta(f *testing.F) {
	for _, window := range []time.Duration{0, time.Hour} {
		f.Add("sound", "7:1000", "5-1", "9-2", "64", encode(sampleState(window)), `{"source":true,"grace":{"stated":true,"period":5},"failures":3}`)
	}
	f.Fuzz(func(t *testing.T, health, expiry, version, head, written, state, scans string) {
		filter := new(Filter)
		m, err := filter.parseMeta([]string{"1", version, head, written, state, scans, health, "read", expiry, ""}, &protocol.Meta{})
		if err != nil && !fault.IsAny(err, fault.ErrCorrupt, fault.ErrVersion) {
			t.Fatalf("unclassified error: %v", err)
		}
		if err == nil && m.Exists() {
			exercise(t, m)
		}
		stored := string(expect.Must(json.Marshal(m.Scans)))
		if wait := m.Scans.Grace.Wait(); protocol.ParseScans(stored) != m.Scans || wait < 0 || wait > protocol.LongestGrace {
			t.Fatalf("%q gives %+v", scans, m.Scans)
		}
	})
}

// FuzzServerID checks that an ID comes back from Redis as it was, or each reading would call for a scan.
func FuzzServerID(f *testing.F) {
	f.Add("# Server\r\nrun_id:5e8c29834df5d5500f797a2dc885e69eb1283018\r\nmaster_replid:\xff\r\n")
	f.Fuzz(func(t *testing.T, info string) {
		s := protocol.Scans{Server: serverID(info)}
		if again := protocol.ParseScans(string(expect.Must(json.Marshal(s)))); again != s || len(s.Server) > 33 {
			t.Fatalf("%q comes back as %q", s.Server, again.Server)
		}
	})
}

func FuzzEntry(f *testing.F) {
	f.Add("9-2", "5-1", "", sampleID, "12345678")
	f.Add("9-2", "5-1", encode(sampleState(0)), "", "")
	f.Fuzz(func(t *testing.T, id, prev, state, layerID, digests string) {
		e, err := parseEntry(redis.XMessage{ID: id, Values: map[string]any{"prev": prev, "state": state, "layer": layerID, "digests": digests}})
		switch {
		case err != nil && !errors.Is(err, fault.ErrCorrupt):
			t.Fatalf("unclassified error: %v", err)
		case err != nil:
		case e.State != nil:
			exercise(t, protocol.Meta{State: *e.State, Version: e.At})
		case len(sampleState(0).Spec.Unpack(nil, e.Digests))*8 != len(digests):
			t.Fatalf("some of %d bytes are no digest", len(digests))
		}
	})
}

// FuzzShard checks that a value is accepted only if it is this shard's, at full
// length, with all the bits that its header claims.
func FuzzShard(f *testing.F) {
	state := sampleState(0)
	s := new(Filter).Shards(state.Spec.Hasher, state.Top())
	sound := append(s.header(0, Marks{7, 6, 8, 0}), make([]byte, s.ShardBytes())...)
	sound[headerBytes] = 0xff
	f.Add(sound)
	f.Fuzz(func(t *testing.T, value []byte) {
		_, err := s.checkValue(0, value)
		if err != nil && (!errors.Is(err, fault.ErrCorrupt) || string(value) == string(sound)) {
			t.Fatalf("got %v", err)
		}
		if err == nil && (len(value) != len(sound) || string(value[:throughAt]) != string(sound[:throughAt]) ||
			words.CountBytes(value[headerBytes:]) < int(value[48])) {
			t.Fatalf("%x is accepted", value)
		}
	})
}
