package protocol

import (
	"slices"
	"time"

	"github.com/bloomsync/bloomsync/internal/probe"
)

// journal is the entries that a replica has applied lately. If Redis loses some,
// it sends their digests again. Older keys are only bits, and can be put back
// only a whole layer at a time.
type journal struct {
	entries []journaled
	bytes   int64
	passed  []Position // recent ones through which the copy has had every key
}

type journaled struct {
	Entry
	holder *held
	until  int64 // the end of its layer's period
	at     time.Time
}

const (
	// JournalAge is longer than a deposed master goes on taking writes.
	JournalAge = time.Minute
	// journalIdle is how soon an idle replica gives the memory back.
	journalIdle = 5 * time.Second
	// MaxJournalBytes and minJournalBytes bound its size.
	MaxJournalBytes, minJournalBytes = 4 << 20, 2 << 10
	// JournalOverhead is the memory of an entry besides its digests.
	JournalOverhead = 160
)

func (j *journal) add(e Entry, holder *held, now time.Time) {
	j.entries = append(j.entries, journaled{Entry: e, holder: holder, until: holder.Until, at: now})
	j.bytes += int64(len(e.Digests)) + JournalOverhead
}

// trim keeps recent entries up to MaxJournalBytes, and others up to half the size of the filter.
func (j *journal) trim(filterBytes int64, now time.Time) {
	n := 0
	for ; n < len(j.entries); n++ {
		e, limit := j.entries[n], int64(MaxJournalBytes)
		if now.Sub(e.at) > JournalAge || now.Sub(j.entries[len(j.entries)-1].at) > journalIdle {
			limit = min(limit, max(minJournalBytes, filterBytes/2))
		}
		if j.bytes <= limit {
			break
		}
		j.bytes -= int64(len(e.Digests)) + JournalOverhead
		e.holder.newest = max(e.holder.newest, e.At.Stamp)
	}
	if most := max(64, len(j.entries)); len(j.passed) > 4*most {
		j.passed = slices.Clone(j.passed[len(j.passed)-2*most:])
	}
	clear(j.entries[:n])
	if j.entries = j.entries[n:]; n > len(j.entries) {
		j.entries = slices.Clone(j.entries)
	}
}

// noteResent says that an entry's keys were sent again to a layer whose period ends at until.
// If Redis's clock has gone back, no later period is to be had.
func (j *journal) noteResent(at Position, until int64) {
	for i, e := range j.entries {
		if e.At == at {
			j.entries[i].until = min(e.until, until)
		}
	}
}

// applied reports whether h has taken the entry with a stamp.
func (j *journal) applied(stamp Stamp, h *held) bool {
	return slices.ContainsFunc(j.entries, func(e journaled) bool { return e.holder == h && e.At.Stamp == stamp })
}

// has looks at the last few entries only.
func (j *journal) has(at Position) bool {
	return slices.ContainsFunc(j.entries[max(0, len(j.entries)-8):], func(e journaled) bool { return e.At == at })
}

func (j *journal) digestsOf(h *held, hasher probe.Hasher) (digests []probe.Digest) {
	for _, e := range j.entries {
		if e.holder == h {
			digests = hasher.Unpack(digests, e.Digests)
		}
	}
	return digests
}
