package protocol

import (
	"strconv"
	"strings"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
)

// Stamp orders writes. It is its writer's time in Unix microseconds, raised above
// every stamp that the writer has seen. So within one log no clock matters; the
// writers' clocks order only two logs that Redis has forked.
type Stamp int64

// Add returns the stamp d later.
func (s Stamp) Add(d time.Duration) Stamp { return s + Stamp(d.Microseconds()) }

// Time is about when s was made.
func (s Stamp) Time() time.Time { return time.UnixMicro(int64(s)) }

// AtCommit stands in a State for the stamp of its own commit, which only Redis can know.
const AtCommit Stamp = 1<<53 - 1

// beforeAll is the stamp of no write.
const beforeAll Stamp = 0

// Position is the ID of a log entry. Its token tells it from an entry that a
// failover has put in its place.
type Position struct {
	Stamp Stamp
	Token uint64
}

func (p Position) String() string {
	return strconv.FormatInt(int64(p.Stamp), 10) + "-" + strconv.FormatUint(p.Token, 10)
}

// After is the lowest stream ID above every position with p's stamp.
func (p Position) After() Position { return Position{Stamp: p.Stamp + 1} }

// ParsePosition is the inverse of String.
func ParsePosition(text string) (Position, error) {
	left, right, _ := strings.Cut(text, "-")
	stamp, errStamp := strconv.ParseUint(left, 10, 53)
	token, errToken := strconv.ParseUint(right, 10, 64)
	if errStamp != nil || errToken != nil {
		return Position{}, fault.New(fault.ErrCorrupt, "%.40q is not a log position", text)
	}
	return Position{Stamp(stamp), token}, nil
}

// MarshalText writes p as Redis does.
func (p Position) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText is the inverse of MarshalText.
func (p *Position) UnmarshalText(text []byte) (err error) {
	*p, err = ParsePosition(string(text))
	return err
}

// Entry is one record of the log: a new state, or digests for a layer.
type Entry struct {
	At, Prev Position
	State    *State
	Layer    string
	Tag      string // lets a writer know its own claims
	Digests  string // packed
}
