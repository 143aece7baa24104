package protocol

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// Claim is an AddIfNew. The log orders all claims: a key is new if the copy lacks
// it just before the entry that claims it.
type Claim struct {
	Won     []bool
	Decided int // the first so many have their answer
	Done    bool
	Err     error

	abandoned bool // its caller has stopped waiting
	digests   []probe.Digest
	after     uint64 // the queued keys that come before it
	first     uint64 // claimed keys are numbered too
}

// ErrUndecided is the outcome of a claim that nobody can tell. False would be
// taken to mean that someone else has won.
var ErrUndecided = fmt.Errorf("%w: %w", fault.ErrUndecided, fault.Stale(nil))

// claims is those that are not yet decided, in order.
type claims struct {
	id       string // starts the tag of this replica's entries
	list     []*Claim
	decided  uint64 // the number of the first key that is not
	end      uint64
	sent     uint64 // keys below this number may be in the log
	inFlight uint64 // the end of the append in progress, or 0
}

func (q *claims) push(c *Claim) {
	c.first, q.end = q.end, q.end+uint64(len(c.digests))
	q.list = append(q.list, c)
}

// next returns digests to append, and their tag. stored is the queued keys that are in Redis.
func (q *claims) next(most int, stored uint64) (digests []probe.Digest, tag string) {
	for _, c := range q.list {
		if c.after > stored || len(digests) == most {
			break
		}
		rest := c.digests[max(q.decided, c.first)-c.first:]
		digests = append(digests, rest[:min(len(rest), most-len(digests))]...)
	}
	return digests, q.id + strconv.FormatUint(q.decided, 10)
}

// own reports whether e is the first entry with the next undecided keys. A repeat decides nothing.
func (q *claims) own(e Entry, keys int) (first uint64, ok bool) {
	number, mine := strings.CutPrefix(e.Tag, q.id)
	first, _ = strconv.ParseUint(number, 10, 64) // only this replica writes its ID
	return first, mine && first <= q.decided && q.decided < first+uint64(keys)
}

// decide adds the digests of an entry of its own to top, and answers their claims.
func (q *claims) decide(first uint64, digests []probe.Digest, all *probe.Group, top *layer.Bits) {
	var changed [probe.Chunk]bool
	for digests = digests[q.decided-first:]; len(digests) > 0; {
		c := q.list[0]
		won := c.Won[q.decided-c.first:]
		chunk := digests[:min(len(digests), len(won), probe.Chunk)]
		all.TestBatch(chunk, won)
		top.AddChunk(chunk, &changed)
		for i := range chunk {
			won[i] = changed[i] && !won[i]
		}
		c.Decided += len(chunk)
		if digests, q.decided = digests[len(chunk):], q.decided+uint64(len(chunk)); len(chunk) == len(won) {
			c.Done, q.list = true, q.list[1:]
		}
	}
}

// fail ends the claims that have a key numbered below end. Their decided keys keep their answers.
func (q *claims) fail(end uint64, err error) {
	for len(q.list) > 0 && q.decided < end {
		c := q.list[0]
		c.Done, c.Err, q.decided, q.list = true, err, c.first+uint64(len(c.digests)), q.list[1:]
	}
}

// failSent ends the claims that may be in the log.
func (q *claims) failSent(err error) { q.fail(max(q.sent, q.inFlight), err) }

// withdrawAbandoned drops the keys that no caller waits for and that cannot be in the
// log. Stored later, they would have no winner. Later claims are renumbered.
func (q *claims) withdrawAbandoned() {
	if !slices.ContainsFunc(q.list, func(c *Claim) bool { return c.abandoned }) {
		return
	}
	firstUnsent, list := max(q.decided, q.sent, q.inFlight), q.list
	q.list, q.end = nil, list[0].first
	for _, c := range list {
		if c.abandoned {
			c.digests = c.digests[:min(uint64(len(c.digests)), firstUnsent-min(firstUnsent, c.first))]
			c.Won = c.Won[:len(c.digests)]
		}
		if len(c.digests) > c.Decided {
			q.push(c)
		} else {
			q.end += uint64(c.Decided)
		}
	}
}

// pendingKeys is the number of claimed keys that are not yet decided.
func (q *claims) pendingKeys() int { return int(q.end - q.decided) }
