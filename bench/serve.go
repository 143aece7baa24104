package main

import (
	"bufio"
	"encoding/csv"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/redistest"
)

// startServe returns the address of bloomsync serve, which lasts until stop.
func startServe(dir string, args ...string) (addr string, stop func()) {
	cmd := exec.Command(filepath.Join(dir, "bloomsync"), append([]string{"serve", "--listen", "127.0.0.1:0"}, args...)...)
	redistest.DieWithParent(cmd)
	messages := must(cmd.StderrPipe())
	check(cmd.Start())
	_, addr, _ = strings.Cut(strings.TrimSpace(must(bufio.NewReader(messages).ReadString('\n'))), "serving on ")
	return addr, func() { _, _ = cmd.Process.Kill(), cmd.Wait() }
}

// serveSuite gives the same client the module, and then the sidecar in front of the same Redis.
func serveSuite(server *redistest.Server, _ *redis.Client) {
	const capacity = 1_000_000
	needBloomModule(server)
	dir := buildCommand()
	defer func() { check(os.RemoveAll(dir)) }()
	clients := []*redis.Client{redis.NewClient(&redis.Options{Addr: server.Addr, PoolSize: 64})}
	for _, args := range [][]string{{"redis://" + server.Addr}, {"redis://" + server.Addr, "--fresh"}, {dir}} {
		addr, stop := startServe(dir, args...)
		defer stop()
		clients = append(clients, redis.NewClient(&redis.Options{Addr: addr, PoolSize: 64}))
	}
	var held [][]byte // every other key, so that half of the lookups are of present ones
	for pair := range slices.Chunk(manyKeys()[:2*capacity], 2) {
		held = append(held, pair[0])
	}
	for _, rdb := range clients {
		f := inBloomModule(rdb, "held", capacity)
		for part := range slices.Chunk(held, 50_000) {
			f.add(part)
		}
	}

	table("A filter of a million keys at 1%", "client", "command", "connections", "RedisBloom, ns a key", "serve, speed ÷ that", "with --fresh", "from a file")
	compare := func(client, command string, connections int, measure func(*redis.Client) float64) {
		var measures []func() float64
		for _, rdb := range clients {
			measures = append(measures, func() float64 { return measure(rdb) })
		}
		ns := race(measures...)
		row(client, command, fmt.Sprint(connections), figure(ns[0]), times(ns[0]/ns[1]), times(ns[0]/ns[2]), times(ns[0]/ns[3]))
	}
	for _, c := range []struct {
		command                 string
		each, connections, keys int
	}{{"BF.EXISTS", 1, 1, 10_000}, {"BF.EXISTS", 1, 64, 32_000}, {"BF.MEXISTS of 1,000", 1000, 1, 1e6}, {"BF.MEXISTS of 1,000", 1000, 8, 1e6}} {
		compare("go-redis", c.command, c.connections, func(rdb *redis.Client) float64 {
			return spread(c.connections, c.keys, func(keys [][]byte) {
				for part := range slices.Chunk(keys, c.each) {
					if c.each == 1 {
						check(rdb.BFExists(ctx, "held", part[0]).Err())
					} else {
						check(rdb.BFMExists(ctx, "held", asArgs(part)...).Err())
					}
				}
			}, func() {})
		})
		compare("redis-benchmark", c.command, c.connections, func(rdb *redis.Client) float64 {
			host, port, _ := net.SplitHostPort(rdb.Options().Addr)
			args := []string{"-h", host, "-p", port, "-c", fmt.Sprint(c.connections), "-n", fmt.Sprint(c.keys / c.each), "--csv", strings.Fields(c.command)[0], "held"}
			for _, key := range manyKeys()[1:][:c.each] {
				args = append(args, strings.ReplaceAll(string(key), "\x00", "0")) // an argument cannot hold NUL
			}
			reader := csv.NewReader(strings.NewReader(string(must(exec.Command("redis-benchmark", args...).Output()))))
			reader.LazyQuotes = true
			rows := must(reader.ReadAll())
			last := rows[len(rows)-1]
			return 1e9 / must(strconv.ParseFloat(last[len(last)-7], 64)) / float64(c.each)
		})
	}
	for _, c := range []struct {
		command string
		each    int
		load
	}{{"BF.ADD", 1, load{capacity, 500, 1}}, {"BF.ADD", 1, load{capacity, 6400, 64}}, {"BF.MADD of 1,000", 1000, load{capacity, 300_000, 1}}} {
		compare("go-redis", c.command, c.goroutines, func(rdb *redis.Client) float64 { return inModule(rdb, c.load, c.each, moduleAdd)() })
	}
}
