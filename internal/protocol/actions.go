package protocol

import (
	"time"

	"github.com/bloomsync/bloomsync/internal/probe"
)

// Action is I/O that a Replica asks for. Whoever carries it out fills in its
// results and hands it to [Replica.Finish].
type Action interface{ base() *Outcome }

// Outcome is part of every Action.
type Outcome struct {
	Err  error
	slot slot
}

func (o *Outcome) base() *Outcome { return o }

// A replica has at most one action in each slot. So a transfer never holds up the log.
type slot int

const (
	logSlot slot = iota
	fetchSlot
	upkeepSlot
	waitSlot
	scanSlot
	slots
)

// Join reads the meta hash in full, and the clock.
type Join struct {
	Outcome
	// MayHaveExpired asks, if nothing is found, whether the server is one on which
	// keys expire without its clock moving, as with miniredis's FastForward.
	MayHaveExpired bool

	Meta    Meta
	Reading Reading
	Expired bool
}

// Append is digests for the top layer of a state.
type Append struct {
	Digests  []probe.Digest
	Packed   string
	Tag      string
	Stamp    Stamp
	Limit    int64 // see Room
	Once     bool  // it must not be repeated unseen
	Remember Remember
}

// Request is one round trip to a filter's meta hash and log.
type Request struct {
	Known    Meta      // an append is refused unless its version is current
	Append   *Append   // nil to only read
	Follow   *Position // where to read the log from, after the append
	Time     bool      // read the clock
	Identify bool      // ask for the server's Identity
	Count    bool      // estimate the keys in the shards of Known's top layer
	Idle     bool      // nobody is waiting for the answer
}

// Reply answers a Request.
type Reply struct {
	Meta     Meta
	Appended bool // as Meta.Head
	// NotAppended is set with an error that has certainly kept the append from taking effect.
	NotAppended bool
	After       Position // the entry before the appended one
	Entries     []Entry  // as many as continue the log without a gap
	Reading     Reading
	TopKeys     float64 // infinite if a shard is missing
}

// GetAppendedEntry returns the entry that r has added to the log, if reply.Appended is set.
func (r *Request) GetAppendedEntry(reply *Reply) Entry {
	return Entry{At: reply.Meta.Head, Prev: reply.After, Layer: r.Known.Top().ID, Tag: r.Append.Tag, Digests: r.Append.Packed}
}

// Exchange is a Request and its Reply.
type Exchange struct {
	Outcome
	Request
	Reply

	progress
	kind appendKind
}

// Fetch reads shards into the copy.
type Fetch struct {
	Outcome
	Hasher   probe.Hasher
	Layers   []*LayerFetch
	First    bool // it is the first load
	Finished int  // the layers whose shards have all been looked at

	reached progress
	changes int
}

// CancelFetch ends the Fetch in progress early. It is not handed back.
type CancelFetch struct{ Outcome }

// Job is work that one process does for all. Its lease saves the others from
// repeating it; no promise rests on one.
type Job string

// The jobs.
const (
	NoLease       Job = ""
	CheckpointJob Job = "checkpoint"
	RepairJob     Job = "repair"
	RebuildJob    Job = "rebuild"
	AuditJob      Job = "audit"
	SaveJob       Job = "save"
)

// Commit carries out an Edit under the lease of a Job.
type Commit struct {
	Outcome
	Edit  Edit
	Job   Job
	Clock Clock
	// In place of Edit: a checkpoint from the log, not from the copy, or the recovery of Lost's meta hash.
	FromLog, TrimAll bool
	Lost             *Meta

	Committed bool
	Reading   Reading
	Server    Identity
	Uploads   []Upload // of the last attempt, which may have been committed even after an error

	event   Event   // to announce on success
	saved   []*held // the layers that a checkpoint writes to
	uploads bool    // it holds fetches back
}

// Audit looks for damaged shards. Reading them also keeps LRU eviction off keys
// that local lookups never touch.
type Audit struct {
	Outcome
	Meta      Meta
	Layers    []Layer
	Job       Job
	LeaseLife time.Duration // of AuditJob
	Headers   bool          // read every header, not a sample
	Thorough  bool          // read every bit
	Sweep     bool          // also delete the shards of abandoned uploads
	Now       Moment

	Damaged [][]int // for each of Layers
	NoLog   bool
}

// Rewrite writes shards whatever their condition, from a copy that has all their keys.
type Rewrite struct {
	Outcome
	Meta   Meta
	Layers []Held
	Now    Moment
}

// CallForRepair tells other replicas of damage that this one cannot repair.
type CallForRepair struct{ Outcome }

// Replicate waits until Redis's own replicas have the log through At.
type Replicate struct {
	Outcome
	At       Position
	Replicas int

	writeCount uint64
}

// ScanSource does what [Replica.DueScan] says, under the lease on rebuilds.
type ScanSource struct {
	Outcome
	Began bool // it had the lease, and a scan was due
}

// EventKind is bloomsync.EventKind.
type EventKind string

// The kinds of event; package bloomsync documents them.
const (
	Live         EventKind = "live"
	Stale        EventKind = "stale"
	Failed       EventKind = "error"
	Reloaded     EventKind = "reload"
	Repaired     EventKind = "repair"
	Checkpointed EventKind = "checkpoint"
	Relayered    EventKind = "layers"
	ScanEnded    EventKind = "scan"
)

// Cause says why there was a reload or a repair.
type Cause string

// The causes.
const (
	LeftTheLog    Cause = "the log was trimmed, forked or restarted"
	NewRevision   Cause = "bits were merged into the shards"
	LostFilter    Cause = "lost filter"
	LostMeta      Cause = "lost meta hash"
	LostLog       Cause = "lost log"
	LostShards    Cause = "damaged shards"
	LostEntries   Cause = "lost entries"
	LostBits      Cause = "lost bits"
	LostLayer     Cause = "lost layer"
	LostRemoval   Cause = "undone Replace or Rebuild"
	LostDelete    Cause = "undone Delete"
	LostDeadline  Cause = "undone Expire"
	StartedOver   Cause = "damage that only the source can repair"
	RemovedLayers Cause = "removed layers that had come back"
)

// Event is something that has happened to a replica.
type Event struct {
	Kind  EventKind
	Cause Cause
	Err   error
}
