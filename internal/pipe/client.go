// Package pipe is the Redis plumbing that all features share: checked clients,
// and pipelines that reach masters, end with their context, and survive script
// flushes and slot migrations.
package pipe

import (
	"context"
	"reflect"
	"slices"
	"strings"
	"unsafe"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/fault"
)

// Client is a go-redis client that has been checked.
type Client struct {
	rdb redis.UniversalClient
	// Cluster is the ClusterClient that rdb is or wraps, or nil. Without one the
	// server can still be a Cluster of one shard, so no command may span slots.
	Cluster *redis.ClusterClient
	// DB is the number of its database.
	DB int
}

// Check refuses clients that could answer from the wrong server.
func Check(rdb redis.UniversalClient) (Client, error) {
	const advice = "use a Client, FailoverClient or ClusterClient"
	inner := unwrap(rdb)
	if inner == nil {
		return Client{}, fault.New(fault.ErrInvalid, "the Redis client is nil")
	}
	switch client := inner.(type) {
	case *redis.Client:
		return Client{rdb: rdb, DB: client.Options().DB}, nil
	case *redis.ClusterClient:
		return Client{rdb: rdb, Cluster: client}, nil
	case *redis.Ring:
		return Client{}, fault.New(fault.ErrInvalid, "redis.Ring moves a dead server's keys to one that lacks them; "+advice)
	case *redis.AutoPipeliner:
		return Client{}, fault.New(fault.ErrInvalid, "redis.AutoPipeliner hides its client's topology and database; pass the client that it was made from")
	}
	if isGoRedisType(reflect.Indirect(reflect.ValueOf(inner)).Type()) { // such as MultiDBClient, whose databases share no keys
		return Client{}, fault.New(fault.ErrInvalid, "%T is not supported, because it may send commands to servers that lack the keys; "+advice, inner)
	}
	return Client{rdb: rdb}, nil
}

func isGoRedisType(t reflect.Type) bool { return strings.HasPrefix(t.PkgPath(), clientType.PkgPath()) }

// Node returns a client for commands that have no key and must reach the master of key.
func (c Client) Node(ctx context.Context, key string) (Client, error) {
	if c.Cluster == nil {
		return c, nil
	}
	var node *redis.Client
	if err := Interruptibly(ctx, func() (err error) { node, err = c.Cluster.MasterForKey(ctx, key); return err }); err != nil {
		return c, Classify(ctx, err)
	}
	return Client{rdb: node}, nil
}

// IsMiniredis reports whether the server is that stand-in for tests.
func (c Client) IsMiniredis(ctx context.Context) bool {
	single, ok := unwrap(c.rdb).(*redis.Client)
	if !ok {
		return false
	}
	// miniredis wants the protocol named, and this is the one that the connection has.
	hello := c.Do(ctx, "hello", single.Options().Protocol).Val()
	if fields, isMap := hello.(map[any]any); isMap {
		return fields["server"] == "miniredis"
	}
	fields, _ := hello.([]any)
	return slices.Contains(fields[:min(2, len(fields))], any("miniredis"))
}

// Universal returns the client as it was given.
func (c Client) Universal() redis.UniversalClient { return c.rdb }

var clientType = reflect.TypeFor[redis.UniversalClient]()

// unwrap returns the go-redis client inside wrappers such as those for
// tracing, or nil if that is nil. A wrapper's methods do not show what it wraps.
func unwrap(rdb redis.UniversalClient) redis.UniversalClient {
	const mostWrappers = 16 // a wrapper can point at itself
	for range mostWrappers {
		v := reflect.Indirect(reflect.ValueOf(rdb))
		if !v.IsValid() {
			return nil
		}
		if v.Kind() != reflect.Struct || isGoRedisType(v.Type()) {
			break
		}
		field, found := clientField(v.Type())
		if !found {
			break
		}
		// The field may be unexported, which reflect reads only through its address.
		if !v.CanAddr() {
			addressable := reflect.New(v.Type()).Elem()
			addressable.Set(v)
			v = addressable
		}
		rdb, _ = reflect.TypeAssert[redis.UniversalClient](reflect.NewAt(field.Type, unsafe.Add(v.Addr().UnsafePointer(), field.Offset)).Elem())
	}
	return rdb
}

// clientField finds the client that a wrapper embeds, or else the first that it holds.
func clientField(wrapper reflect.Type) (chosen reflect.StructField, found bool) {
	for field := range wrapper.Fields() {
		if field.Type.Implements(clientType) && (!found || field.Anonymous && !chosen.Anonymous) {
			chosen, found = field, true
		}
	}
	return chosen, found
}
