package layer

import (
	"sync"
	"unsafe"

	"github.com/bloomsync/bloomsync/internal/probe"
)

// claimLocks serialize AddIfNew by digest. The list is read inside them, so two
// callers cannot win one key in two layers. A large batch takes them all.
type claimLocks [32]struct {
	sync.Mutex
	_ [probe.LineBytes - 8]byte
}

func (s Stack) loadStripes() *claimLocks {
	if s.claims.Load() == nil {
		s.claims.CompareAndSwap(nil, new(claimLocks))
	}
	return s.claims.Load()
}

// ClaimKey adds *key and reports whether it was absent.
func (s Stack) ClaimKey(k probe.KeyType, key unsafe.Pointer) bool {
	s.panicIfNotStarted()
	l := s.list()
	d := l.Digest(k, key)
	won := !l.TestDigest(d) && s.claimOne(d)
	if !won && l.rewritesPresentKeys {
		s.Add([]probe.Digest{d})
	}
	return won
}

func (s Stack) claimOne(d probe.Digest) bool {
	for {
		if won, decided := s.tryClaim(d); decided {
			return won
		}
	}
}

// tryClaim decides nothing if the top layer is full.
func (s Stack) tryClaim(d probe.Digest) (won, decided bool) {
	stripe := &s.loadStripes()[d.Lo%uint64(len(claimLocks{}))]
	stripe.Lock()
	l := s.list()
	older := probe.Group{Tables: l.Tables[1:]}
	seen := len(older.Tables) > 0 && older.Test(d)
	changed, count := l.Tables[0].TryAdd(d)
	if count == probe.Refused {
		changed, count = l.addReserved(d)
	}
	if count != probe.Refused && !l.hasCapacity(count) {
		// Unlock can yield to the next waiter, so each waiter would write before any had sealed.
		l.top.table.Seal()
	}
	stripe.Unlock()
	if !s.finishWrite(l, count) {
		if count == probe.Refused {
			return false, false
		}
		s.Add([]probe.Digest{d})
	}
	return changed && !seen, true
}

// ClaimKeys is ClaimKey for any number of keys, in order.
func (s Stack) ClaimKeys(keys probe.Keys, won []bool) {
	s.panicIfNotStarted()
	var buf [probe.Chunk]probe.Digest
	for i := 0; i < keys.Len; i += len(buf) {
		l := s.list()
		digests := l.HashForWrite(keys.From(i), &buf)
		answers := won[i : i+len(digests)]
		l.TestPrefetched(digests, answers)
		s.claimAbsent(digests, answers)
		if l.rewritesPresentKeys {
			s.Add(digests)
		}
	}
}

// claimAbsent sets found, the result of a test, to whether each digest was claimed.
func (s Stack) claimAbsent(digests []probe.Digest, found []bool) {
	absent := 0
	for _, f := range found {
		if !f {
			absent++
		}
	}
	for absent > len(claimLocks{}) && len(digests) > 0 {
		n := s.claimMany(digests, found)
		digests, found = digests[n:], found[n:]
	}
	for i, d := range digests {
		found[i] = !found[i] && s.claimOne(d)
	}
}

// claimMany decides some of the first digests and returns their number,
// which is 0 if the top layer is full.
func (s Stack) claimMany(digests []probe.Digest, found []bool) int {
	all := s.loadStripes()
	for i := range all {
		all[i].Lock()
	}
	l := s.list()
	count := probe.Refused
	n, bits := l.reserveCapacity(len(digests))
	if digests = digests[:n]; n > 0 {
		if len(l.Tables) > 1 {
			l.TestBatch(digests, found) // a racing winner may have written an older layer
		}
		count = l.AddNew(digests, found)
		l.releaseCapacity(bits)
	}
	for i := range all {
		all[i].Unlock()
	}
	if !s.finishWrite(l, count) {
		s.Add(digests)
	}
	return len(digests)
}
