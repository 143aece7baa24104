package pipe

import (
	"bytes"
	"context"
	"fmt"
	"strings"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"
)

// A Redis replica lags its master, so a "no" read from one can be wrong. This
// file keeps reads off replicas.

// replicaError passes for the READONLY that Redis gives a write on a replica.
type replicaError struct{}

func (replicaError) RedisError() {}
func (replicaError) Error() string {
	return "READONLY the client points at a Redis replica, whose answers can be old; bloomsync needs the master"
}

// execOnMasters is Exec that fails if a replica has answered.
func (c Client) execOnMasters(ctx context.Context, p redis.Pipeliner) error {
	switch {
	case c.Cluster == nil:
	case c.Cluster.Options().ReadOnly:
		return c.execNodeByNode(ctx, p.Cmds())
	case c.Cluster.Options().ClusterSlots == nil:
		return exec(ctx, p) // a replica in a Cluster redirects such a client
	}
	return execAskingRole(ctx, c.rdb, p)
}

// execAskingRole ends the pipeline with HELLO, whose reply has the server's
// role. Unlike ROLE, INFO or a write, HELLO passes every ACL, maxmemory and
// MISCONF. A proxy that refuses it is taken for the master that it stands for.
func execAskingRole(ctx context.Context, rdb redis.UniversalClient, p redis.Pipeliner) error {
	asked, hello := p.Len(), redis.NewRawCmd(ctx, "hello")
	_ = p.Process(ctx, hello) // a pipeline only queues
	cmds, err := p.Exec(ctx)
	if _, role, told := bytes.Cut(hello.Val(), []byte("\r\nrole\r\n")); told && !bytes.HasPrefix(role, []byte("$6\r\nmaster")) {
		// A refused write makes go-redis dial again, and after a failover the
		// address may lead to the new master. This one changes nothing anywhere.
		p = rdb.Pipeline()
		p.Unlink(ctx, KeyPrefix)
		_, _ = p.Exec(ctx)
		return replicaError{}
	}
	if IsReply(hello.Err()) {
		err = nil
	}
	return firstFailure(cmds[:asked], err)
}

// execNodeByNode picks the nodes itself. go-redis sends a pipeline to replicas
// if it has only reads, and decides that anew for each part that it retries.
func (c Client) execNodeByNode(ctx context.Context, cmds []redis.Cmder) error {
	parts := map[*redis.Client]redis.Pipeliner{}
	for _, cmd := range cmds {
		node, err := c.Cluster.MasterForKey(ctx, firstKey(cmd))
		if err != nil {
			return err
		}
		if parts[node] == nil {
			parts[node] = node.Pipeline()
		}
		_ = parts[node].Process(ctx, cmd) // a pipeline only queues
	}
	var nodes errgroup.Group
	for node, part := range parts {
		nodes.Go(func() error { return execAskingRole(ctx, node, part) })
	}
	err := nodes.Wait()
	if err != nil {
		c.Cluster.ReloadState(ctx)
	}
	if isReadOnly(err) {
		return fmt.Errorf("%w: %w", errDemoted, err)
	}
	return err
}

func firstKey(cmd redis.Cmder) string {
	at := 1
	if strings.HasPrefix(cmd.Name(), "eval") {
		at = 3
	}
	key, _ := cmd.Args()[at].(string)
	return key
}
