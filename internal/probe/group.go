package probe

import (
	"encoding/binary"
	"unsafe"
)

// Group is the tables of one filter, newest first. A key is present if any has it.
type Group struct {
	Hasher Hasher
	Tables []Table
}

// Test reports whether any table has d.
func (g *Group) Test(d Digest) bool {
	if isAccelerated() {
		return testAsm(g, d.Lo, d.Hi)
	}
	return g.testGo(d)
}

// prefetchStep is how many keys are hashed before their lines are prefetched. The
// lines then arrive while the next keys are hashed.
const prefetchStep = 64

func (g *Group) hashAndPrefetch(keys Keys, buf *[Chunk]Digest, isForWrite bool) []Digest {
	n, top := min(keys.Len, Chunk), &g.Tables[0]
	step := prefetchStep
	if len(top.lines) <= cachedLines {
		step = Chunk
	} else if g.Hasher.prefetchesWhileHashing() {
		digests := g.Hasher.hashChunkAndPrefetch(keys, buf[:], top.lines)
		if isForWrite && top.geometry.Probes > 1 {
			top.PrefetchForWrite(digests)
		}
		return digests
	}
	for i := 0; i < n; i += step {
		if digests := g.Hasher.HashChunk(keys.From(i), buf[i:i+step]); isForWrite {
			top.PrefetchForWrite(digests)
		} else {
			top.Prefetch(digests, 1)
		}
	}
	return buf[:n]
}

// HashForWrite returns the digests of the first Chunk keys, after PrefetchForWrite in the newest table.
func (g *Group) HashForWrite(keys Keys, buf *[Chunk]Digest) []Digest {
	return g.hashAndPrefetch(keys, buf, true)
}

// TestKeys tests any number of keys.
func (g *Group) TestKeys(keys Keys, found []bool) {
	if len(g.Tables) == 0 {
		clear(found[:keys.Len])
		return
	}
	var buf [Chunk]Digest
	for i := 0; i < keys.Len; i += Chunk {
		g.TestPrefetched(g.hashAndPrefetch(keys.From(i), &buf, false), found[i:])
	}
}

// TestBatch tests at most Chunk digests.
func (g *Group) TestBatch(digests []Digest, found []bool) {
	if len(g.Tables) == 0 {
		clear(found[:len(digests)])
		return
	}
	g.Tables[0].Prefetch(digests, 1)
	g.TestPrefetched(digests, found)
}

// TestPrefetched is TestBatch after a Prefetch in the newest table.
func (g *Group) TestPrefetched(digests []Digest, found []bool) {
	g.Tables[0].testPrefetched(digests, found)
	if len(g.Tables) > 1 {
		g.testOlder(digests, found)
	}
}

// AddNew adds to the newest table those of at most Chunk digests that are not
// found, in order. It sets found to whether each was new to every table, and
// returns Add's count.
func (g *Group) AddNew(digests []Digest, found []bool) (count int64) {
	var s subset
	s.gather(digests, found, false)
	clear(found[:len(digests)])
	count = g.Tables[0].AddBatch(s.digests[:s.n], &s.found)
	s.scatter(found)
	return count
}

func (g *Group) testOlder(digests []Digest, found []bool) {
	var s subset
	for i := 1; i < len(g.Tables); i++ {
		if g.Tables[i].isCheapToProbe() {
			g.Tables[i].testPrefetched(digests, s.found[:])
			orInto(found[:len(digests)], &s.found)
			continue
		}
		s.gather(digests, found, false)
		g.Tables[i].Prefetch(s.digests[:s.n], 1)
		g.Tables[i].testPrefetched(s.digests[:s.n], s.found[:])
		s.scatter(found)
	}
}

func orInto(found []bool, more *[Chunk]bool) {
	into, from := unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(found))), len(found)), (*[Chunk]byte)(unsafe.Pointer(more))[:]
	for ; len(into) >= 8; into, from = into[8:], from[8:] {
		binary.NativeEndian.PutUint64(into, binary.NativeEndian.Uint64(into)|binary.NativeEndian.Uint64(from))
	}
	for i := range into {
		into[i] |= from[i]
	}
}
