// Package fault holds the sentinel errors that every package shares. The
// public packages re-export and document them.
package fault

import (
	"errors"
	"fmt"
)

// See package bloomsync for what each means.
var (
	ErrTryAgain    = errors.New("bloomsync: the same call may succeed later")
	ErrRefused     = errors.New("bloomsync: the server refuses this client")
	ErrInvalid     = errors.New("bloomsync: invalid argument")
	ErrTooLarge    = errors.New("bloomsync: too large")
	ErrNotFound    = errors.New("bloomsync: filter not found")
	ErrMismatch    = errors.New("bloomsync: filters do not match")
	ErrCorrupt     = errors.New("bloomsync: damaged data")
	ErrVersion     = errors.New("bloomsync: unknown format version")
	ErrStale       = errors.New("bloomsync: replica is not known to be current")
	ErrIncomplete  = Also(errors.New("bloomsync: the filter waits for a scan of its source"), ErrTryAgain)
	ErrBusy        = Also(errors.New("bloomsync: filter is being rebuilt"), ErrTryAgain)
	ErrInterrupted = Also(errors.New("bloomsync: interrupted; try again"), ErrTryAgain)
	ErrShrunk      = errors.New("bloomsync: the source has far fewer keys than at its last scan")
	ErrUndecided   = errors.New("bloomsync: the outcome of AddIfNew is unknown, and the key may be added")
	ErrBacklogFull = Also(errors.New("bloomsync: backlog of unsent keys is full"), ErrTryAgain)
	ErrReadOnly    = errors.New("bloomsync: opened read-only")
	ErrAbsent      = errors.New("bloomsync: the key does not exist")
	ErrClosed      = errors.New("bloomsync: closed")
)

// New returns an error that matches kind and names its cause.
func New(kind error, format string, args ...any) error {
	return fmt.Errorf("%w: %w", kind, fmt.Errorf(format, args...))
}

// Also returns an error that reads and matches as err does, and matches kind too.
func Also(err, kind error) error { return &also{err, kind} }

type also struct {
	error
	kind error
}

func (a *also) Unwrap() error        { return a.error }
func (a *also) Is(target error) bool { return errors.Is(a.kind, target) }

// WrongType is the error for a key that holds something else than it should.
func WrongType(format string, args ...any) error {
	return Also(New(ErrMismatch, format, args...), ErrCorrupt)
}

var errOnlyStale = Also(ErrStale, ErrTryAgain)

// Stale returns an ErrStale that also matches cause, if there is one. It can pass, unless its cause cannot.
func Stale(cause error) error {
	switch {
	case cause == nil:
		return errOnlyStale
	case IsAny(cause, ErrNotFound, ErrMismatch, ErrVersion, ErrTooLarge, ErrCorrupt, ErrRefused, ErrInvalid, ErrClosed):
		return fmt.Errorf("%w: %w", ErrStale, cause)
	}
	return fmt.Errorf("%w: %w", errOnlyStale, cause)
}

// IsAny reports whether err matches one of kinds.
func IsAny(err error, kinds ...error) bool {
	for _, kind := range kinds {
		if errors.Is(err, kind) {
			return true
		}
	}
	return false
}

// FailOpen returns err. If it is not nil, it sets every answer to true.
func FailOpen(found []bool, err error) error {
	for i := 0; i < len(found) && err != nil; i++ {
		found[i] = true
	}
	return err
}

var errStaleWithoutCause = Stale(nil)

// DoubtOrStale returns doubt, or if that is nil and isStale is set, ErrStale.
func DoubtOrStale(doubt error, isStale bool) error {
	if doubt == nil && isStale {
		return errStaleWithoutCause
	}
	return doubt
}
