package bloomsync

import (
	"log/slog"
	"time"

	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/protocol"
)

// The option interfaces are sealed. An option in the wrong place does not compile.
type (
	// FilterOption is an option of [New], [NewSized], [SizeFor], [RateFor] and
	// [CreateIfMissing]. A stored filter remembers these.
	FilterOption interface {
		applyFilter(layer.Request) layer.Request
	}
	// SaveOption is an option of [Save] and [Replace].
	SaveOption interface{ applySave(*settings) }
	// LoadOption is an option of [Load] and [Verify].
	LoadOption interface{ applyLoad(*settings) }
	// OpenOption is an option of [Open] and [OpenFrom].
	OpenOption interface{ applyOpen(*settings) }
	// RemoteOption is an option of [OpenRemote].
	RemoteOption interface{ applyRemote(*settings) }
	// RebuildOption is an option of [Shared.Rebuild].
	RebuildOption interface{ applyRebuild(*settings) }
	// GuardOption is an option of [NewGuard].
	GuardOption interface{ applyGuard(*settings) }
)

// filterOption passes its request by value, so that sizing allocates nothing.
type filterOption func(layer.Request) layer.Request

func (o filterOption) applyFilter(r layer.Request) layer.Request { return o(r) }

// Fixed stops growth. Past capacity the rate rises and [Stats].Full is set.
func Fixed() FilterOption {
	return filterOption(func(r layer.Request) layer.Request { r.Fixed = true; return r })
}

// MaxBytes stops growth at a memory ceiling; 0 is none. At the ceiling the
// rate rises and [Stats].Full is set.
func MaxBytes(bytes uint64) FilterOption {
	return filterOption(func(r layer.Request) layer.Request { r.MaxBytes = bytes; return r })
}

// Seed replaces the default seed, a constant. Filters with different seeds
// have different false positives and cannot be merged. The hash is not
// cryptographic: a secret seed hinders chosen false positives but does not
// rule them out.
func Seed(seed uint64) FilterOption {
	return filterOption(func(r layer.Request) layer.Request { r.Seed = seed; return r })
}

// XXH3 hashes string, byte and array keys with XXH3 instead of MetroHash, which makes
// calls on keys of uneven length up to 1.8 times as fast. The filter is stored in format 2, which releases
// without this option refuse. Integer keys keep their own hash, which is faster still.
func XXH3() FilterOption {
	return filterOption(func(r layer.Request) layer.Request { r.Algorithm = probe.XXH3; return r })
}

// LowerCaseSeed is the [Seed] of a filter that ignores case, as "bloomsync build
// --fold-case" makes it. Every call converts string and byte keys as strings.ToLower
// does, with no allocation for ASCII keys of up to 256 bytes.
// A handle whose filter is replaced by one of the other kind returns [ErrMismatch].
const LowerCaseSeed uint64 = probe.LowerCaseSeed

// Window makes the filter answer "seen in the last d": a key is present for at
// least d after it was last added, and gone 1.3 d + 5 ms after. Capacity is then
// the number of keys in one window. d is from 10 ms to ten years; 0 is no window.
func Window(d time.Duration) FilterOption {
	return filterOption(func(r layer.Request) layer.Request { r.Window = d; return r })
}

// settings is what all other options set.
type settings struct {
	create       *layer.Request
	ttl          time.Duration
	mirror       bool
	unmirrored   bool
	progress     func(done, total uint64)
	maxStaleness time.Duration
	backlog      int
	replicas     int
	failWhenFull bool
	readOnly     bool
	offline      bool
	onEvent      func(Event)
	logger       *slog.Logger
	grace        protocol.Grace
	policy       RebuildPolicy
	capacity     uint64
	rate         float64
	rehash       *protocol.Rehash
	allowShrink  bool
	trustLocal   bool
	whileDown    bool
}

// option has the methods of all interfaces; a constructor's result type picks among them.
type option func(*settings)

func (o option) applySave(s *settings)    { o(s) }
func (o option) applyLoad(s *settings)    { o(s) }
func (o option) applyOpen(s *settings)    { o(s) }
func (o option) applyRemote(s *settings)  { o(s) }
func (o option) applyRebuild(s *settings) { o(s) }
func (o option) applyGuard(s *settings)   { o(s) }

func settingsOf[Option any](opts []Option, apply func(Option, *settings)) settings {
	s := settings{maxStaleness: 10 * time.Second, backlog: 1 << 20}
	for _, o := range opts {
		apply(o, &s)
	}
	return s
}

// CreateIfMissing creates the filter if the name is free. If it is not, the stored
// capacity, hash, seed and a lower rate win. A higher stored rate is [ErrMismatch], except that
// [OpenFrom] rebuilds the filter at rate. So is another [Window], or none where one
// is asked for or the reverse.
func CreateIfMissing(capacity uint64, rate float64, opts ...FilterOption) interface {
	OpenOption
	RemoteOption
} {
	r := request(capacity, rate, opts)
	return option(func(s *settings) { s.create = &r })
}

// TTL gives every key of the filter one deadline, d from now by Redis's clock.
// Save and Replace always set it; Open and OpenRemote only when they create
// the filter. Without it Save keeps the deadline and Replace removes it. See
// also [Expire].
func TTL(d time.Duration) interface {
	SaveOption
	OpenOption
	RemoteOption
} {
	return option(func(s *settings) { s.ttl = d })
}

// Mirror creates the filter so that its writers checkpoint within a second, which keeps
// the first lookup of a [Remote] cheap and its memory small, at some cost to writes.
// OpenRemote implies it, and Replace keeps it. Open and Save give [ErrMismatch] for a
// stored filter that is not mirrored; Rebuild or [StartMirroring] makes it one.
func Mirror() interface {
	SaveOption
	OpenOption
	RebuildOption
} {
	return option(func(s *settings) { s.mirror = true })
}

// AllowUnmirrored makes [OpenRemote] create a missing filter without [Mirror]. It opens any existing one either way.
func AllowUnmirrored() RemoteOption { return option(func(s *settings) { s.unmirrored = true }) }

// Progress reports the bytes of a transfer as it goes, one call at a time.
// total rises if the transfer has to start over.
func Progress(report func(done, total uint64)) interface {
	SaveOption
	LoadOption
	OpenOption
	RebuildOption
} {
	return option(func(s *settings) { s.progress = report })
}

// MaxStaleness is how long a replica goes on saying "no" without hearing from
// Redis. The default is 10 s; 0 is no bound.
func MaxStaleness(d time.Duration) OpenOption {
	return option(func(s *settings) { s.maxStaleness = d })
}

// Backlog is how many keys of Add and AddIfNew may wait for Redis. The default is
// 1,048,576, which takes about 50 MB when full.
func Backlog(keys int) OpenOption { return option(func(s *settings) { s.backlog = keys }) }

// FailWhenFull makes an Add or AddIfNew that does not fit in the backlog return
// [ErrBacklogFull], adding nothing, instead of waiting. A batch larger than the
// backlog is taken only when the backlog is empty.
func FailWhenFull() OpenOption { return option(func(s *settings) { s.failWhenFull = true }) }

// WaitForReplicas makes Flush, Close, Once, Insert, Rebuild, a winning AddIfNew and each write of a [Remote]
// also wait until n of Redis's own replicas have the write, so that a failover to one of them
// keeps it even if this process has ended. It costs a round trip and a replication.
// An AddIfNew whose wait fails returns false and [ErrUndecided].
func WaitForReplicas(n int) interface {
	OpenOption
	RemoteOption
} {
	return option(func(s *settings) { s.replicas = n })
}

// ReadOnly makes a replica that writes nothing to Redis: no keys, checkpoints or repairs.
func ReadOnly() OpenOption { return option(func(s *settings) { s.readOnly = true }) }

// AllowOffline lets Open succeed while Redis is out of reach. Until it is back,
// Test returns true and [ErrStale], and Adds queue. A server that answers with
// a refusal, such as for a wrong password, is still Open's error.
func AllowOffline() OpenOption { return option(func(s *settings) { s.offline = true }) }

// OnEvent calls handle for each [Event], in order, on a goroutine of its own.
// Events are dropped while 256 are waiting.
func OnEvent(handle func(Event)) OpenOption { return option(func(s *settings) { s.onEvent = handle }) }

// Logger logs each [Event]: errors and staleness as warnings, checkpoints for
// debugging, and the rest as information.
func Logger(logger *slog.Logger) OpenOption { return option(func(s *settings) { s.logger = logger }) }

// Grace states the longest time from a key's Add until a scan of the source can
// see its row. Scans then wait for that long, and no longer.
//
// Without it, Redis remembers each key for an hour, and a rebuild waits 5 s and
// keeps those keys. So slow transactions are safe, and a key that was added and
// deleted in that hour outlives the rebuild. Grace(0) spares a filter that is
// never rebuilt that memory.
//
// Given when opening, it covers that handle's keys and is stored with the filter,
// where the longest holds until a Replace or Delete. Given to Rebuild, it covers
// all keys, for that call.
func Grace(d time.Duration) interface {
	OpenOption
	RemoteOption
	RebuildOption
} {
	return option(func(s *settings) { s.grace = protocol.Grace{Stated: true, Period: d} })
}

// RebuildPolicy says when [AutoRebuild] rebuilds. A field that is zero never calls for it.
type RebuildPolicy struct {
	// Age is the longest time since the last rebuild or first fill.
	Age time.Duration
	// Layers is the most layers to keep; 1 rebuilds as soon as the filter has grown.
	Layers int
	// Rate is the highest false positive rate to put up with.
	Rate float64
}

// AutoRebuild has a filter that [OpenFrom] opens rebuilt in the background, by one
// process at a time. The rebuild takes the rate that [CreateIfMissing] asks for, and its
// capacity, or more if the keys need it. After a failure all processes wait, from 1 s up to
// 10 minutes. After a rebuild, Layers and Rate count again once the filter has a
// tenth more keys, and a minute has passed, or twenty times as long as the scan took.
func AutoRebuild(when RebuildPolicy) OpenOption { return option(func(s *settings) { s.policy = when }) }

// AllowShrink accepts a scan that gives under a tenth of the last scan's keys. Without
// it such a scan is [ErrShrunk], since a wrong schema or row policy looks the same.
// Given when opening, it covers all of that handle's scans.
func AllowShrink() interface {
	OpenOption
	RebuildOption
} {
	return option(func(s *settings) { s.allowShrink = true })
}

// Resize gives a rebuilt filter another capacity and rate. A 0 leaves that one
// as it would be: the rate stays, and the capacity rises to fit a grown filter.
func Resize(capacity uint64, rate float64) RebuildOption {
	return option(func(s *settings) { s.capacity, s.rate = capacity, rate })
}

// Rehash gives a rebuilt filter the hash and seed that [New] would with opts: pass
// [XXH3], [Seed], or neither for the defaults. Other options are ignored.
//
// Digests cannot be converted, so a rebuild that changes them scans twice. Between the
// scans the filter fails open, and keys that the source does not give are dropped.
func Rehash(opts ...FilterOption) RebuildOption {
	r := request(0, 0, opts)
	return option(func(s *settings) { s.rehash = &protocol.Rehash{Algorithm: r.Algorithm, Seed: r.Seed} })
}

// TrustLocal makes a [Guard] act on a local "no" without confirming it. That is
// as fast as Test, but refuses a key that another process has just added: for
// about a millisecond, and in an outage for up to the staleness bound.
func TrustLocal() GuardOption { return option(func(s *settings) { s.trustLocal = true }) }

// CommitWhileDown makes [Guard.Insert] commit even if Redis has been out of reach
// for 500 ms. Its keys stay queued, and are sent when Redis is back. Until then
// they are present in this process, and a Guard that cannot reach Redis either
// asks its loader; but a process that can reach it refuses them. If this process
// dies first, they are refused until the next scan, which follows by itself only if Redis
// has restarted or failed over. A Redis that answers but refuses writes is still an error.
func CommitWhileDown() GuardOption { return option(func(s *settings) { s.whileDown = true }) }
