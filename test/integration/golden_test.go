package integration

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
)

// TestGolden_Version1RedisKeys opens what the first release wrote: shards, a log with keys
// that they lack, and a grown layer.
func TestGolden_Version1RedisKeys(t *testing.T) {
	server, rdb := startParallelServer(t)
	saved, logged := expect.Named("saved", 50), expect.Named("logged", 150)
	recording := expect.Golden(t, "v1-redis.json", func() []byte {
		expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(saved, 100, 0.01)))
		s := openShared(t, rdb)
		expect.OK(t, s.AddBatch(ctx, logged))
		expect.OK(t, s.Close(ctx))
		var commands [][][]byte
		record := func(args ...string) {
			commands = append(commands, nil)
			for _, arg := range args {
				commands[len(commands)-1] = append(commands[len(commands)-1], []byte(arg))
			}
		}
		for _, key := range listShardKeys(server) {
			record("set", key, rdb.Get(ctx, key).Val())
		}
		for _, key := range []string{metaKey, "bloomsync:{f}:layers"} {
			for field, value := range rdb.HGetAll(ctx, key).Val() {
				record("hset", key, field, value)
			}
		}
		for _, entry := range rdb.XRange(ctx, logKey, "-", "+").Val() {
			args := []string{"xadd", logKey, entry.ID}
			for field, value := range entry.Values {
				args = append(args, field, fmt.Sprint(value))
			}
			record(args...)
		}
		server.Do("flushall")
		return expect.Must(json.MarshalIndent(commands, "", " "))
	})
	var commands [][][]byte
	expect.OK(t, json.Unmarshal(recording, &commands))
	for _, command := range commands {
		args := []any{string(command[0])}
		for _, arg := range command[1:] {
			args = append(args, arg)
		}
		server.Do(args...)
	}
	if info := expect.Must(bloomsync.Inspect(ctx, rdb, name)); info.Layers != 2 || info.LogEntries == 0 {
		t.Errorf("%+v", info)
	}
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), saved, logged)
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(saved, 100, 0.01)))
	later := addAndFlush(t, openShared(t, rdb), "later", 10)
	filtertest.AssertContainsAll(t, loadFilter(t, rdb), saved, logged, later)
}
