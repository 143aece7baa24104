// Package store is the keys and scripts of a filter in Redis; docs/formats.md
// lists them. It holds no state and decides nothing: package protocol does.
package store

import (
	"embed"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/protocol"
)

// Filter names one filter on one client.
type Filter struct {
	Client  pipe.Client
	Name    string
	escaped string
}

// Bind checks the client and the name.
func Bind(rdb redis.UniversalClient, name string) (*Filter, error) {
	client, err := pipe.Check(rdb)
	if err != nil {
		return nil, err
	}
	escaped, err := pipe.EscapeName(name)
	if err != nil {
		return nil, err
	}
	return &Filter{client, name, escaped}, nil
}

// key names one of the keys that share the filter's hash slot.
func (f *Filter) key(kind string) string { return pipe.KeyPrefix + "{" + f.escaped + "}:" + kind }

func (f *Filter) metaAndLog(more ...string) []string {
	return append([]string{f.key("meta"), f.key("log")}, more...)
}

// Bell is the channel on which changes are announced.
func (f *Filter) Bell() string { return f.key("bell") }

// shardKey has no hash tag, so that shards spread over a Cluster.
func (f *Filter) shardKey(layerID string, shard int) string {
	return pipe.KeyPrefix + f.escaped + ":" + layerID + ":" + strconv.Itoa(shard)
}

// scratchKey is in the same slot as shardKey.
func scratchKey(shardKey, nonce string) string { return pipe.KeyPrefix + "{" + shardKey + "}:" + nonce }

// Random is the source of IDs and tokens. The simulator seeds it.
var Random = rand.Uint64

// NewID returns a random name for a lease, a writer or a scratch key.
func NewID() string { return fmt.Sprintf("%0*x", protocol.IDLength, Random()) }

// The token of a position has 19 digits: a 9, three for the database, and 15 at
// random. Channels are common to all databases, so a listener needs the second part.
const tokenDatabases, tokenRandom = 1000, 1e15

func tokenPrefix(db int) uint64 { return 9*tokenDatabases + uint64(db%tokenDatabases) }

func (f *Filter) newToken() uint64 {
	return tokenPrefix(f.Client.DB)*tokenRandom + Random()%tokenRandom
}

// InOtherDatabase reports whether p is known to be of another database than db.
// A token that does not start with a 9 does not tell.
func InOtherDatabase(p protocol.Position, db int) bool {
	prefix := p.Token / tokenRandom
	return prefix >= tokenPrefix(0) && prefix != tokenPrefix(db)
}

//go:embed lua
var luaFiles embed.FS

func readLua(names ...string) string {
	sources := make([]string, len(names))
	for i, name := range names {
		source, err := luaFiles.ReadFile("lua/" + name + ".lua")
		if err != nil {
			panic(err)
		}
		sources[i] = string(source)
	}
	return strings.Join(sources, "\n")
}

func script(names ...string) *redis.Script { return pipe.Script(readLua(names...)) }

var (
	readScript    = script("decimal", "meta", "read")
	appendScript  = script("decimal", "meta", "append")
	commitScript  = script("decimal", "meta", "commit")
	createScript  = script("decimal", "shard", "create")
	mergeScript   = pipe.Script(pipe.BitFunctions, readLua("decimal", "shard", "merge"))
	setScript     = pipe.Script(pipe.BitFunctions, readLua("decimal", "shard", "set"))
	barrierScript = script("barrier")
	extendScript  = script("extend")
	leaseScript   = script("lease")
	pinScript     = script("pin")
	stageScript   = script("stage")
	sweepScript   = script("sweep")
)
