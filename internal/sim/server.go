package sim

import (
	"bufio"
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/alicebob/miniredis/v2"
	resp "github.com/alicebob/miniredis/v2/server"
)

// server is one Redis master. miniredis holds its data and runs its commands,
// on the caller's goroutine, so that the schedule alone decides their order.
type server struct {
	name      string
	data      *miniredis.Miniredis
	scripts   map[string]*script // by SHA-1
	publish   func(channel, message string)
	firstSeen map[string]int // numbers the keys in the order of their first write

	clockError  time.Duration
	lastTick    time.Time
	refusesInfo bool
	life        int  // counts its starts
	full        bool // maxmemory is reached, and nothing may be evicted

	peer   *resp.Peer
	output bytes.Buffer
}

func newServer(name string) *server {
	s := &server{name: name, data: miniredis.NewMiniRedis(), scripts: map[string]*script{}, firstSeen: map[string]int{}, lastTick: time.Now()}
	conn, err := s.data.Dial() // which registers the commands
	must(err)
	must(conn.Close())
	s.peer = resp.NewPeer(bufio.NewWriter(&s.output))
	return s
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}

// tick expires keys by the server's own clock.
func (s *server) tick() {
	now := time.Now().Add(s.clockError)
	s.data.SetTime(now)
	s.data.FastForward(now.Sub(s.lastTick))
	s.lastTick = now
}

// Redis refuses the writes that can take memory under maxmemory, but not once a script has written.
var takesMemory = map[string]bool{
	"set": true, "setrange": true, "setbit": true, "bitop": true, "hset": true, "xadd": true,
	"del": false, "unlink": false, "hdel": false, "xtrim": false, "rename": false, "persist": false, "pexpire": false, "pexpireat": false,
}

// execute returns the reply to a command, which is good until the next. wrote
// says whether the script that calls it has written.
func (s *server) execute(args []string, wrote *bool) []byte {
	name := strings.ToLower(args[0])
	grows, writes := takesMemory[name]
	switch {
	case name == "hello":
		return []byte("*2\r\n$4\r\nrole\r\n$6\r\nmaster\r\n")
	case name == "info" && s.refusesInfo:
		return []byte("-NOPERM this user has no permissions to run the 'info' command\r\n")
	case name == "info":
		return appendBulk(nil, fmt.Sprintf("# Server\r\nrun_id:%s.%d\r\n", s.name, s.life))
	case name == "eval" || name == "evalsha":
		return s.evaluate(name == "evalsha", args[1:])
	case name == "publish":
		s.publish(args[1], args[2])
		return []byte(":0\r\n")
	case grows && s.full && !*wrote:
		return []byte("-OOM command not allowed when used memory > 'maxmemory'.\r\n")
	}
	if *wrote = *wrote || writes; writes {
		key := args[1]
		if name == "rename" {
			key = args[2]
		}
		s.firstSeen[key] = cmp.Or(s.firstSeen[key], len(s.firstSeen)+1)
	}
	s.output.Reset()
	s.data.Server().Dispatch(s.peer, args)
	s.peer.Flush()
	return s.output.Bytes()
}

// keys does not sort by name, as the names of shards are random.
func (s *server) keys() []string {
	keys := s.data.Keys()
	slices.SortFunc(keys, func(a, b string) int { return s.firstSeen[a] - s.firstSeen[b] })
	return keys
}

// snapshot is the commands that restore a server's keys, as an RDB file would.
type snapshot struct {
	at       time.Time
	commands [][]string
}

func (s *server) snapshot() snapshot {
	s.tick()
	saved := snapshot{at: time.Now()}
	for _, key := range s.keys() {
		switch s.data.Type(key) {
		case "string":
			value, _ := s.data.Get(key)
			saved.commands = append(saved.commands, []string{"set", key, value})
		case "hash":
			fields, _ := s.data.HKeys(key)
			for _, field := range fields {
				saved.commands = append(saved.commands, []string{"hset", key, field, s.data.HGet(key, field)})
			}
		case "stream":
			entries, _ := s.data.Stream(key)
			for _, e := range entries {
				saved.commands = append(saved.commands, append([]string{"xadd", key, e.ID}, e.Values...))
			}
		}
		if left := s.data.TTL(key); left > 0 {
			saved.commands = append(saved.commands, []string{"pexpireat", key, fmt.Sprint(s.lastTick.Add(left).UnixMilli())})
		}
	}
	return saved
}

// restart comes back with the keys of a snapshot.
func (s *server) restart(from snapshot) {
	s.tick()
	s.data.FlushAll()
	s.life++
	clear(s.scripts)
	for _, command := range from.commands {
		s.execute(command, new(true))
	}
}
