package store

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/protocol"
)

// The fields of the scripts' replies, of which a poll has the first six.
const (
	formatField = iota
	versionField
	headField
	writtenField
	stateField
	scansField
	healthField
	verdictField
	expiryField
	rebuilderField
)

// futureFormat is the health of a filter that only a later release can read.
const futureFormat protocol.Health = "future"

// parseMeta reads a reply. It parses the state only if that is not known's.
func (f *Filter) parseMeta(fields []string, known *protocol.Meta) (protocol.Meta, error) {
	m := protocol.Meta{Name: f.Name}
	if len(fields) <= healthField {
		return m, m.Fail(fault.ErrCorrupt, "a script's reply has %d fields", len(fields))
	}
	if m.Health = protocol.Health(fields[healthField]); m.Health == futureFormat {
		return m, m.Fail(fault.ErrVersion, "Redis holds format %.20q, and this release reads formats 1 and 2", fields[formatField])
	}
	m.Format, _ = strconv.Atoi(fields[formatField]) // a missing filter has none
	var errVersion, errHead, errWritten error
	m.Version, errVersion = protocol.ParsePosition(fields[versionField])
	m.Head, errHead = protocol.ParsePosition(fields[headField])
	m.Written, errWritten = strconv.ParseInt(fields[writtenField], 10, 64)
	if err := errors.Join(errVersion, errHead, errWritten); err != nil {
		return m, m.Fail(fault.ErrCorrupt, "its meta hash is altered: %w", err)
	}
	switch m.Text = fields[stateField]; {
	case m.Health != protocol.Sound && m.Health != protocol.NoLog:
	case m.Version == known.Version && m.Text == known.Text && known.Exists():
		m.State = known.State
	default:
		var err error
		if m.State, err = protocol.ParseState(m.Text, m.Version); errors.Is(err, fault.ErrVersion) {
			m.Health = futureFormat
			return m, fmt.Errorf("%q: %w", f.Name, err)
		} else if err != nil {
			m.Health = protocol.NoMeta
		}
	}
	if m.Format == 1 && m.Exists() && fields[scansField] != "" {
		m.Scans = protocol.ParseScans(fields[scansField])
	}
	if len(fields) > rebuilderField {
		m.Rebuilder, m.Expiry.Text = fields[rebuilderField], fields[expiryField]
		_, _ = fmt.Sscanf(m.Expiry.Text, "%d:%d", &m.Expiry.Stamp, &m.Expiry.Deadline) // most filters have none
	}
	return m, nil
}

func (f *Filter) queueRead(b *pipe.Batch) *redis.Cmd {
	return b.Script(readScript, f.metaAndLog(f.key("expiry"), f.leaseKey(protocol.RebuildJob)))
}

func (f *Filter) scriptedMeta(cmd *redis.Cmd, known *protocol.Meta) (m protocol.Meta, verdict string, err error) {
	fields, err := cmd.StringSlice()
	if err == nil {
		m, err = f.parseMeta(fields, known)
	}
	if len(fields) > verdictField {
		verdict = fields[verdictField]
	}
	return m, verdict, err
}

// Read returns the meta hash in full, whatever its health, and a reading of Redis's clock.
func (f *Filter) Read(ctx context.Context) (protocol.Meta, protocol.Reading, error) {
	var meta *redis.Cmd
	server, err := f.asking(ctx, serverQuestions{time: true}, f.Client.Read, func(b *pipe.Batch) { meta = f.queueRead(b) })
	if err != nil {
		return protocol.Meta{}, server.reading, err
	}
	m, _, err := f.scriptedMeta(meta, &protocol.Meta{})
	if err == nil && m.Scans.HasSource {
		var later serverAnswers
		later, err = f.asking(ctx, serverQuestions{identity: true}, f.Client.Run, func(*pipe.Batch) {})
		m.Server = later.identity
	}
	return m, server.reading, err
}

// A poll is one plain command. It does not look at the log, and takes its health to be unchanged.
func (f *Filter) queuePoll(ctx context.Context, b *pipe.Batch) *redis.SliceCmd {
	return b.HMGet(ctx, f.key("meta"), "format", "version", "head", "written", "state", "scans")
}

func (f *Filter) polledMeta(ctx context.Context, cmd *redis.SliceCmd, known *protocol.Meta) (protocol.Meta, error) {
	fields := make([]string, healthField+1)
	for i, value := range cmd.Val() {
		fields[i], _ = value.(string)
	}
	fields[healthField] = string(protocol.Sound)
	m, err := f.parseMeta(fields, known)
	if err == nil && m.Exists() && (m.Format == 1 || m.Format == 2) && (known.Health == protocol.Sound || m.Version != known.Version) {
		return m, nil
	}
	m, _, err = f.Read(ctx)
	return m, err
}

// DamageCall is the message on the bell that asks replicas to look for damage.
const DamageCall = "damage"

// CallForRepair tells live replicas of err, if it is damage, and returns it.
func (f *Filter) CallForRepair(ctx context.Context, err error) error {
	if errors.Is(err, fault.ErrCorrupt) {
		f.Client.Do(ctx, "publish", f.Bell(), DamageCall) // unheard, their own audits still find it
	}
	return err
}
