package bloomsync

import "github.com/bloomsync/bloomsync/internal/fault"

// Match these with errors.Is. The error's text names the cause.
var (
	// ErrTryAgain is matched, beside its own error, by every failure that can pass by
	// itself: Redis out of reach, failing over or out of memory, a replica that lags, and
	// ErrIncomplete, ErrBusy, ErrInterrupted and ErrBacklogFull. Any other needs a change first.
	ErrTryAgain = fault.ErrTryAgain
	// ErrRefused is a server that will not serve this client: a wrong password, an ACL, or a missing command.
	ErrRefused = fault.ErrRefused
	// ErrInvalid is an argument that can never work, such as a capacity of 0 or a redis.Ring.
	ErrInvalid = fault.ErrInvalid
	// ErrTooLarge is a size past a stated limit, a ceiling, or the system's memory.
	ErrTooLarge = fault.ErrTooLarge
	// ErrNotFound is a filter that was never created, was deleted, or has expired.
	ErrNotFound = fault.ErrNotFound
	// ErrMismatch is a filter of another key kind, size, seed, window or mode than the call
	// needs, or a file that is not bloomsync's.
	ErrMismatch = fault.ErrMismatch
	// ErrCorrupt is a file or Redis key that is missing in part, cut short or altered, or a key of another type.
	ErrCorrupt = fault.ErrCorrupt
	// ErrVersion is data in a format that this release does not know.
	ErrVersion = fault.ErrVersion
	// ErrStale is a replica that cannot trust its "no". It wraps the reason, if one is known.
	ErrStale = fault.ErrStale
	// ErrIncomplete is a filter that waits for a scan of its source: its first, or one after Redis may have lost writes.
	ErrIncomplete = fault.ErrIncomplete
	// ErrBusy is a Save or Rebuild that met another's rebuild or scan in progress.
	ErrBusy = fault.ErrBusy
	// ErrInterrupted is a Rebuild, Save, Replace or Once that was cut short, because the
	// filter was replaced meanwhile, or Redis lost its lease or its upload. Call it again.
	ErrInterrupted = fault.ErrInterrupted
	// ErrShrunk is a scan that was refused because its source gave under a tenth of
	// the last scan's keys, which were 1,000 or more; see [AllowShrink].
	ErrShrunk = fault.ErrShrunk
	// ErrUndecided is an AddIfNew whose outcome is unknown: the key may be added
	// with nobody told that they won.
	ErrUndecided = fault.ErrUndecided
	// ErrBacklogFull is an Add refused under [FailWhenFull].
	ErrBacklogFull = fault.ErrBacklogFull
	// ErrReadOnly is a write through a handle opened with [ReadOnly].
	ErrReadOnly = fault.ErrReadOnly
	// ErrAbsent is a key that a [Guard] has kept from its loader.
	ErrAbsent = fault.ErrAbsent
	// ErrClosed is a call after Close.
	ErrClosed = fault.ErrClosed
)
