package pipe

import (
	"net/url"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
)

// KeyPrefix starts every key that this module names.
const KeyPrefix = "bloomsync:"

// MaxName is the length of the longest name, in bytes.
const MaxName = 1024

// EscapeName makes a name safe inside hash tags and patterns.
func EscapeName(name string) (string, error) {
	switch {
	case name == "":
		return "", fault.New(fault.ErrInvalid, "the name is empty")
	case len(name) > MaxName:
		return "", fault.New(fault.ErrTooLarge, "the name has %d bytes, and the limit is %d", len(name), MaxName)
	}
	return url.PathEscape(name), nil
}

// CheckTTL refuses a TTL that Redis would take for a deletion.
func CheckTTL(ttl time.Duration) error {
	if ttl != 0 && ttl < time.Millisecond {
		return fault.New(fault.ErrInvalid, "the TTL %v is under a millisecond", ttl)
	}
	return nil
}
