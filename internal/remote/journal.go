package remote

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
)

// journal is the entries that a Filter has appended recently. With no copy to compare,
// it takes all of them for lost when Redis's identity changes, as in a restart or a failover.
type journal struct {
	resendLock  chan struct{}
	resendCount atomic.Uint64 // a lookup that a resend has overlapped starts over

	mu          sync.Mutex
	last        protocol.Position // of the newest entry
	isResending bool
	serverID    string // that has taken entries
	entries     []journalEntry
	bytes       int
	lost        []journalEntry
}

type journalEntry struct {
	packed   string
	hasher   probe.Hasher
	layerID  string
	stamp    protocol.Stamp
	deadline int64 // of the filter
	addedAt  time.Time
}

// add records an entry that is m's head.
func (j *journal) add(m *protocol.Meta, packed string, now time.Time) {
	if m.Server.ID == "" {
		return // no loss could be noticed
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.updateServer(m.Server)
	j.entries = append(j.entries, journalEntry{packed, m.Spec.Hasher, m.Top().ID, m.Head.Stamp, m.Deadline, now})
	j.last = m.Head
	j.bytes += len(packed) + protocol.JournalOverhead
}

// updateServer marks the entries as lost if server is another one, and otherwise drops the oldest. The caller holds mu.
func (j *journal) updateServer(server protocol.Identity) {
	if server.ID == "" {
		return
	}
	if server.ID != j.serverID {
		j.serverID, j.lost, j.entries, j.bytes = server.ID, append(j.lost, j.entries...), nil, 0
	}
	for len(j.entries) > 0 && (j.bytes > protocol.MaxJournalBytes || server.Asked.Sub(j.entries[0].addedAt) > protocol.JournalAge) {
		j.bytes -= len(j.entries[0].packed) + protocol.JournalOverhead
		j.entries[0], j.entries = journalEntry{}, j.entries[1:]
	}
}

// needsResend reports whether server may lack entries, including those that are being sent again.
func (j *journal) needsResend(server protocol.Identity) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.updateServer(server)
	return len(j.lost) > 0 || j.isResending
}

// beginResend removes and returns the lost entries. The caller holds resendLock.
func (j *journal) beginResend() (lost []journalEntry) {
	j.mu.Lock()
	defer j.mu.Unlock()
	lost, j.lost, j.isResending = j.lost, nil, true
	return lost
}

func (j *journal) endResend(unsent []journalEntry) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.resendCount.Add(1)
	j.lost, j.isResending = append(unsent, j.lost...), false
}

func (j *journal) isEmpty() bool { return j.getLast() == protocol.Position{} }

// getLast returns the position of the newest entry, or zero if there is none.
func (j *journal) getLast() protocol.Position {
	j.mu.Lock()
	defer j.mu.Unlock()
	if len(j.entries)+len(j.lost) == 0 && !j.isResending {
		return protocol.Position{}
	}
	return j.last
}

func (j *journal) clear() {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.entries, j.lost, j.bytes = nil, nil, 0
}

// isRemoved reports whether e's keys have been removed or have expired.
func (e journalEntry) isRemoved(m *protocol.Meta, expiry protocol.Expiry, now protocol.Moment) bool {
	if e.stamp < m.Cutoff || m.Spec.Window != 0 && now.Local.Sub(e.addedAt) >= m.Spec.Window {
		return true
	}
	deadline := e.deadline
	if expiry.Stamp > e.stamp {
		deadline = expiry.Deadline
	}
	// A filter that has expired leaves no cutoff for the next one of its name.
	return m.Index(e.layerID) < 0 && deadline != m.Deadline && protocol.IsPastDeadline(deadline, now.Earliest)
}

// resendLostKeys appends the journal's keys again if the view is of another server than they were sent to.
func (r *Filter) resendLostKeys(ctx context.Context) error {
	if !r.journal.needsResend(r.view.Load().Server) {
		return nil
	}
	select {
	case r.journal.resendLock <- struct{}{}:
		defer func() { <-r.journal.resendLock }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if !r.journal.needsResend(r.view.Load().Server) {
		return nil
	}
	lost := r.journal.beginResend()
	defer func() { r.journal.endResend(lost) }()
	stored, _, err := r.store.Read(ctx) // a poll lacks the record of an early deadline
	if err != nil {
		return err
	}
	for len(lost) > 0 {
		v, room, err := r.waitForRoom(ctx)
		if err != nil {
			return err
		}
		lost = slices.DeleteFunc(lost, func(e journalEntry) bool { return e.isRemoved(&v.Meta, stored.Expiry, v.now()) })
		countBefore := len(lost)
		lost = slices.DeleteFunc(lost, func(e journalEntry) bool { return e.hasher != v.Spec.Hasher })
		if len(lost) < countBefore {
			return v.Fail(fault.ErrMismatch, "Redis may have lost keys that this handle has added, and the filter now has another hash or seed")
		}
		digests, rest := splitEntries(lost, room.Keys)
		if len(digests) == 0 {
			break
		}
		isStored, err := r.storeDigests(ctx, v, room, digests)
		if err != nil {
			return err
		}
		if isStored {
			lost = rest
		}
	}
	return nil
}

// splitEntries returns the first digests of entries, at most maxKeys, and the rest.
func splitEntries(entries []journalEntry, maxKeys int) (digests []probe.Digest, rest []journalEntry) {
	for i, e := range entries {
		takenBytes := min(len(e.packed), (maxKeys-len(digests))*e.hasher.DigestBytes())
		digests, e.packed = e.hasher.Unpack(digests, e.packed[:takenBytes]), e.packed[takenBytes:]
		if e.packed != "" {
			return digests, append([]journalEntry{e}, entries[i+1:]...)
		}
	}
	return digests, nil
}
