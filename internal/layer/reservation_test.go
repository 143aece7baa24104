package layer

import (
	"runtime"
	"sync"
	"testing"

	"github.com/bloomsync/bloomsync/internal/probe"
)

// Batches are paused between choosing their size and writing, while others go on.
func TestReservation_SurvivesPausedBatch(t *testing.T) {
	for name, add := range writers {
		for _, paused := range []int{1, 1000} {
			s := newTestStack(t, Request{Capacity: 1000})
			l, keys := s.List(), newSequentialKeys(0, 4000)
			var writes []func()
			rest := keys
			for range paused {
				n, bits := l.reserveCapacity(probe.Chunk)
				part := hashKeys(s, rest[:n])
				rest = rest[n:]
				writes = append(writes, func() {
					l.top.Add(part)
					l.releaseCapacity(bits)
				})
			}
			var wg sync.WaitGroup
			wg.Go(func() { add(s, rest) })
			for !l.top.table.IsSealed() {
				runtime.Gosched()
			}
			for _, write := range writes {
				write()
			}
			wg.Wait()
			assertContainsAll(t, s, keys)
			assertRate(t, s.List())
			if count := l.top.table.Count(); count > l.limitBits+int64(l.top.geometry.KeyBits()) || count < l.limitBits-l.limitBits/1024 {
				t.Errorf("%s, %d paused: the layer ended with %d bits, and its limit is %d", name, paused, count, l.limitBits)
			}
		}
	}
}

func TestStaleWriters_DoNotWriteToFullLayer(t *testing.T) {
	s := newTestStack(t, Request{Capacity: 1000})
	stale := s.List()
	writers["AddKey"](s, newSequentialKeys(0, 2000))
	before := stale.top.words.Count()
	for _, d := range hashKeys(s, newSequentialKeys(2000, 1000)) {
		stale.Tables[0].TryAdd(d)
		stale.addReserved(d)
	}
	if n, _ := stale.reserveCapacity(probe.Chunk); n > 0 || stale.top.words.Count() != before {
		t.Errorf("the layer has room for %d keys, and %d more bits", n, stale.top.words.Count()-before)
	}
}

// With more threads than a layer has room for keys, the writes in progress would overfill it.
func TestConcurrentAdds_TinyLayerRequiresReservation(t *testing.T) {
	s := newTestStack(t, Request{Capacity: 10})
	l, digests := s.List(), hashKeys(s, newSequentialKeys(0, 2))
	s.Add(digests[:1])
	l.top.Edit(func() { // another writer
		if _, count := l.Tables[0].TryAdd(digests[0]); count == probe.Refused {
			t.Error("a repeated key needs no capacity, and was refused")
		}
		if _, count := l.Tables[0].TryAdd(digests[1]); count != probe.Refused {
			t.Error("a new key was written without a reservation")
		}
	})
}

// Reserved capacity is an upper bound, and must not be taken for keys.
func TestReservationsDoNotGrowALayer(t *testing.T) {
	const crowd = 100
	s, keys := newTestStack(t, Request{Capacity: 1000}), newSequentialKeys(0, 1000)
	l := s.List()
	var reserved int64
	for range 1000 {
		_, bits := l.reserveCapacity(probe.Chunk)
		reserved += bits
	}
	runWhileGrowthIsBlocked(s, crowd, func(i int) { writers["Add"](s, keys[i*10:][:10]) }, func() { l.releaseCapacity(reserved) })
	if assertContainsAll(t, s, keys); s.List() != l || l.top.reserved.Load() != 0 {
		t.Errorf("%d layers, %d bits reserved", len(s.List().Layers), l.top.reserved.Load())
	}
}
