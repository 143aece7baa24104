package store

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/protocol"
)

// These keep each read of the log to a few milliseconds. A range that is known to be small has larger pages.
const (
	pageEntries, smallRangePageEntries = 32, 1024
	smallRangeBytes                    = 5 << 20
)

func parseEntry(message redis.XMessage) (e protocol.Entry, err error) {
	field := func(name string) string {
		text, _ := message.Values[name].(string)
		return text
	}
	if e.At, err = protocol.ParsePosition(message.ID); err != nil {
		return e, err
	}
	if e.Prev, err = protocol.ParsePosition(field("prev")); err != nil {
		return e, err
	}
	if text := field("state"); text != "" {
		state, err := protocol.ParseState(text, e.At)
		e.State = &state
		return e, err
	}
	e.Layer, e.Tag, e.Digests = field("layer"), field("tag"), field("digests")
	if len(e.Layer) != protocol.IDLength || len(e.Digests) == 0 || len(e.Digests)%8 != 0 {
		return e, fault.New(fault.ErrCorrupt, "log entry %v is malformed", e.At)
	}
	return e, nil
}

// chained returns the messages that continue the log from cursor, or from its
// start if that is zero. It stops at the first that does not. Only an entry
// of a later release is an error: taken for corruption, it would be overwritten.
func chained(messages []redis.XMessage, cursor protocol.Position) (entries []protocol.Entry, _ error) {
	for _, message := range messages {
		e, err := parseEntry(message)
		if errors.Is(err, fault.ErrVersion) && len(entries) == 0 {
			return nil, err
		}
		if err != nil || e.Prev != cursor && cursor != (protocol.Position{}) {
			break
		}
		entries, cursor = append(entries, e), e.At
	}
	return entries, nil
}

func (f *Filter) queuePage(ctx context.Context, b *pipe.Batch, cursor protocol.Position) *redis.XMessageSliceCmd {
	return b.XRangeN(ctx, f.key("log"), cursor.After().String(), "+", pageEntries)
}

// Extras is what an exchange carries besides its request.
type Extras struct {
	// SkipRoleCheck is for an idle poll, when the server has just been seen to be a master.
	SkipRoleCheck bool
	Lookups       []*Lookup // are made before the meta hash is read
}

// Exchange makes one round trip, or two if the meta hash is not in order.
func (f *Filter) Exchange(ctx context.Context, r *protocol.Request, extras Extras) (reply protocol.Reply, err error) {
	var (
		appended        *redis.Cmd
		polled          *redis.SliceCmd
		page            *redis.XMessageSliceCmd
		count           keyCount
		mayHaveAppended bool // in an earlier attempt
	)
	send := f.Client.Read
	if extras.SkipRoleCheck || r.Append != nil && r.Follow == nil && f.Client.Cluster == nil { // a replica refuses the append
		send = f.Client.Run
	}
	server, err := f.asking(ctx, serverQuestions{r.Time, r.Identify}, send, func(b *pipe.Batch) {
		for _, lookup := range extras.Lookups {
			lookup.queue(ctx, b)
		}
		if a := r.Append; a == nil {
			polled = f.queuePoll(ctx, b)
		} else {
			queue := b.Script
			if a.Once {
				queue = b.ScriptOnce
			}
			mayHaveAppended = mayHaveAppended || mayHaveRun(appended)
			appended = queue(appendScript, f.metaAndLog(f.key(newerRecent), f.key(olderRecent)), r.Known.Version.String(), a.Limit, int64(a.Stamp), f.newToken(),
				r.Known.Top().ID, a.Tag, a.Packed, f.Bell(), a.Remember.Bytes, int64(a.Remember.From), a.Remember.Until)
		}
		if r.Follow != nil {
			page = f.queuePage(ctx, b, *r.Follow)
		}
		if r.Count {
			count = f.Shards(r.Known.Spec.Hasher, r.Known.Top()).queueCount(ctx, b)
		}
	})
	if err != nil {
		reply.NotAppended = r.Append != nil && r.Append.Once && ctx.Err() == nil && !mayHaveAppended && !mayHaveRun(appended)
		return reply, err
	}
	reply.Reading = server.reading
	defer func() { reply.Meta.Server = reply.Meta.Server.Later(server.identity).Later(r.Known.Server) }()
	if page != nil {
		reply.Entries, _ = chained(page.Val(), *r.Follow) // the meta hash tells whether that state still stands
	}
	if r.Count {
		if reply.TopKeys = math.Inf(1); count.whole() {
			reply.TopKeys = count.keys()
		}
	}
	if polled != nil {
		if reply.Meta, err = f.polledMeta(ctx, polled, &r.Known); page != nil && len(reply.Entries) == 0 && reply.Meta.Head != *r.Follow && err == nil {
			reply.Entries, err = f.readPage(ctx, *r.Follow, reply.Meta.Head, pageEntries) // the meta hash may have been read again, after the page
		}
		return reply, err
	}
	var verdict string
	reply.Meta, verdict, err = f.scriptedMeta(appended, &r.Known)
	prev, done := strings.CutPrefix(verdict, "after ")
	if done && err == nil {
		reply.After, err = protocol.ParsePosition(prev)
	}
	reply.Appended = done && err == nil
	return reply, err
}

// mayHaveRun is for a command that go-redis does not repeat, so that its error is that of its only attempt.
func mayHaveRun(cmd *redis.Cmd) bool { return cmd != nil && !pipe.NotExecuted(cmd.Err()) }

func (f *Filter) readPage(ctx context.Context, cursor, last protocol.Position, maxEntries int64) ([]protocol.Entry, error) {
	var page *redis.XMessageSliceCmd
	err := f.Client.Read(ctx, func(b *pipe.Batch) {
		page = b.XRangeN(ctx, f.key("log"), cursor.After().String(), last.String(), maxEntries)
	})
	if err != nil {
		return nil, err
	}
	return chained(page.Val(), cursor)
}

// ReadLog returns the entries after from, or from the start if that is zero, through m's head.
// If they do not lead there, the error is [protocol.ErrSuperseded].
func (f *Filter) ReadLog(ctx context.Context, from protocol.Position, m *protocol.Meta) (log []protocol.Entry, _ error) {
	maxEntries := int64(pageEntries)
	if m.Exists() && from.Stamp >= m.Watermark.Stamp && m.Unsaved() <= smallRangeBytes {
		maxEntries = smallRangePageEntries
	}
	for from != m.Head {
		page, err := f.readPage(ctx, from, m.Head, maxEntries)
		if err != nil {
			return nil, err
		}
		if len(page) == 0 {
			return nil, protocol.ErrSuperseded
		}
		log, from = append(log, page...), page[len(page)-1].At
	}
	return log, nil
}

// CheckEntry returns [protocol.ErrSuperseded] unless the log has an entry at a position.
func (f *Filter) CheckEntry(ctx context.Context, at protocol.Position) error {
	var entry *redis.XMessageSliceCmd
	err := f.Client.Run(ctx, func(b *pipe.Batch) { entry = b.XRange(ctx, f.key("log"), at.String(), at.String()) })
	if err == nil && len(entry.Val()) == 0 {
		return protocol.ErrSuperseded
	}
	return err
}

// replicationRound bounds one WAIT, which holds a connection, to less than any likely read timeout.
const replicationRound = 400 * time.Millisecond

// AwaitReplicas returns nil once some of Redis's own replicas have the log through at.
func (f *Filter) AwaitReplicas(ctx context.Context, at protocol.Position, replicas int) error {
	node, err := f.Client.Node(ctx, f.key("meta"))
	if err != nil {
		return err
	}
	var inLog, confirmed *redis.Cmd
	err = node.Run(ctx, func(b *pipe.Batch) { // WAIT covers only the writes of its own connection
		inLog = b.Script(barrierScript, f.metaAndLog(), at.String(), NewID())
		confirmed = b.Do(ctx, "wait", replicas, replicationRound.Milliseconds())
	})
	if err != nil {
		return err
	}
	if found, _ := inLog.Bool(); !found {
		return protocol.ErrSuperseded
	}
	if n, _ := confirmed.Int(); n < replicas {
		return fmt.Errorf("bloomsync: %d of the %d Redis replicas asked for have confirmed the keys", n, replicas)
	}
	return nil
}
