package store

import (
	"context"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/protocol"
)

// serverQuestions are about the master that has the meta hash. Scripts cannot ask
// them: serverless services refuse that.
type serverQuestions struct{ time, identity bool }

type serverAnswers struct {
	reading  protocol.Reading
	identity protocol.Identity
}

// asking sends a pipeline, and then the questions.
func (f *Filter) asking(ctx context.Context, q serverQuestions, send func(context.Context, func(*pipe.Batch)) error, build func(*pipe.Batch)) (a serverAnswers, err error) {
	if q == (serverQuestions{}) {
		return a, send(ctx, build)
	}
	var (
		clock *redis.TimeCmd
		info  *redis.StringCmd
	)
	ask := func(b *pipe.Batch) {
		if q.time {
			clock = b.Time(ctx)
		}
		if q.identity {
			info = b.Info(ctx)
		}
	}
	sent := time.Now()
	err = send(ctx, func(b *pipe.Batch) {
		if build(b); f.Client.Cluster == nil {
			ask(b)
		}
	})
	if err == nil && f.Client.Cluster != nil { // in a pipeline, a Cluster would ask any node
		var node pipe.Client
		if node, err = f.Client.Node(ctx, f.key("meta")); err == nil {
			err = node.Run(ctx, ask)
		}
	}
	if err == nil && q.time {
		a.reading = protocol.Reading{Redis: clock.Val(), Sent: sent, Received: time.Now()}
	}
	if err == nil && q.identity {
		a.identity = protocol.Identity{ID: serverID(info.Val()), Asked: sent}
	}
	return a, err
}

// serverID joins the run ID, which changes with each restart, and the replication
// ID, which also changes when a server that was a replica becomes a master again.
func serverID(info string) string {
	var ids []string
	for _, field := range []string{"\nrun_id:", "\nmaster_replid:"} {
		_, rest, _ := strings.Cut(info, field)
		id, _, _ := strings.Cut(rest, "\n")
		id = strings.ToValidUTF8(strings.TrimSpace(id[:min(len(id), 16)]), "")
		if strings.Trim(id, "0") != "" { // some services give zeros, which never change
			ids = append(ids, id)
		}
	}
	return strings.Join(ids, "/")
}
