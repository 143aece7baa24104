package bloomsync

import (
	"context"
	"log/slog"
	"time"

	"github.com/bloomsync/bloomsync/internal/protocol"
)

// Status describes how a replica is doing.
type Status struct {
	// Name is the filter's.
	Name string
	// Doubt is nil while the replica is live. Otherwise it is the error that
	// Test returns for an absent key.
	Doubt error
	// Closed says that Close has been called.
	Closed bool
	// Connected says that the last exchange with Redis succeeded.
	Connected bool
	// Polling says that Pub/Sub is not working, so that other processes' keys
	// take up to a second to arrive, not a millisecond.
	Polling bool
	// Lag is the time since the replica was last known to hold everything. An
	// idle replica checks every 3 s.
	Lag time.Duration
	// Backlog is the number of keys that are not yet known to be in Redis.
	Backlog int
	// LogBytes is about the memory that the log takes in Redis.
	LogBytes uint64
	// LastError is the latest failure, even if things work again.
	LastError   error
	LastErrorAt time.Time
	// LastScan is the last scan of the source, by any process.
	LastScan Scan
	// Blind is nil unless the filter has a source and Redis does not tell its run ID,
	// as when the ACL lacks INFO. It says what can then go unnoticed.
	Blind error
	// These count events since Open.
	Reloads, Repairs, Checkpoints, Errors uint64
}

// Status is cheap: it touches neither Redis nor the bits.
func (s *Shared[K]) Status() Status {
	r := s.replica.Status()
	return Status{
		Name: r.Name, Doubt: r.Doubt, Closed: r.Closed, Connected: r.Connected, Polling: r.Polling, Lag: r.Lag, Backlog: r.Backlog,
		LogBytes: r.LogBytes, LastError: r.LastError, LastErrorAt: r.LastErrorAt, LastScan: lastScan(r.Scans), Blind: r.Blind,
		Reloads: r.Reloads, Repairs: r.Repairs, Checkpoints: r.Checkpoints, Errors: r.Errors,
	}
}

// Event is something that has happened to a replica; see [OnEvent].
type Event struct {
	Kind EventKind
	// Err is set for EventStale and EventError.
	Err error
}

// EventKind says what has happened.
type EventKind string

// The kinds of [Event].
const (
	EventLive       = EventKind(protocol.Live)         // Test can say "no", at first or again
	EventStale      = EventKind(protocol.Stale)        // it no longer can
	EventError      = EventKind(protocol.Failed)       // something failed and will be retried; repeats are thinned out
	EventReload     = EventKind(protocol.Reloaded)     // the shards had to be read again
	EventRepair     = EventKind(protocol.Repaired)     // this replica put back data that Redis had lost
	EventCheckpoint = EventKind(protocol.Checkpointed) // this replica saved the log into the shards
	EventLayers     = EventKind(protocol.Relayered)    // the filter grew, moved its window, or was rebuilt or replaced
	EventScan       = EventKind(protocol.ScanEnded)    // a scan of the source has ended, in any process; see Status.LastScan
)

func (s settings) eventHandler(name string) func(protocol.Event) {
	if s.onEvent == nil && s.logger == nil {
		return nil
	}
	return func(internal protocol.Event) {
		e := Event{EventKind(internal.Kind), internal.Err}
		if s.logger != nil {
			e.log(s.logger, name, string(internal.Cause))
		}
		if s.onEvent != nil {
			s.onEvent(e)
		}
	}
}

func (e Event) log(logger *slog.Logger, name, cause string) {
	level, attrs := slog.LevelInfo, []slog.Attr{slog.String("filter", name)}
	if cause != "" {
		attrs = append(attrs, slog.String("cause", cause))
	}
	if e.Err != nil {
		level, attrs = slog.LevelWarn, append(attrs, slog.Any("error", e.Err))
	} else if e.Kind == EventCheckpoint {
		level = slog.LevelDebug
	}
	logger.LogAttrs(context.Background(), level, "bloomsync: "+string(e.Kind), attrs...)
}
