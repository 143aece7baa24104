package redisbloom

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/expect"
)

// urlVariable names a server with the module. Without it, recordings are replayed.
const urlVariable = "BLOOMSYNC_REDISBLOOM_URL"

var ctx = context.Background()

// recording is a file in testdata; its README has the fields.
type recording struct {
	Added, Probed  int
	FalsePositives []int `json:"false_positives"`
	Scandump       []reply
}

type reply struct {
	Iter int64
	Data []byte
}

func record(name string) (r recording) {
	if err := json.Unmarshal(expect.Must(os.ReadFile("testdata/"+name+".json")), &r); err != nil {
		panic(err)
	}
	return r
}

func items(first, end int) (keys []string) {
	for i := first; i < end; i++ {
		keys = append(keys, fmt.Sprintf("item:%d%s", i, strings.Repeat("é", i%11)))
	}
	return keys
}

func (r recording) body() (bytes []byte) {
	for _, chunk := range r.Scandump[1:] {
		bytes = append(bytes, chunk.Data...)
	}
	return bytes
}

const (
	headerBytes = 20
	linkBytes   = 53
)

// firstLinks is the filter as it was when its first n links were just full.
func (r recording) firstLinks(n int) recording {
	header := slices.Clone(r.Scandump[0].Data[:headerBytes+n*linkBytes])
	var count uint64
	for i := range n {
		count += binary.LittleEndian.Uint64(header[headerBytes+i*linkBytes+16:])
	}
	binary.LittleEndian.PutUint64(header, count)
	binary.LittleEndian.PutUint32(header[8:], uint32(n))
	return recording{Added: int(count), Scandump: append([]reply{{1, header}}, r.Scandump[1:1+n]...)}
}

// server holds one filter, on a real server or in a replay.
type server struct {
	t      *testing.T
	client *redis.Client
	key    string
	replay *replay // nil for a real server
}

func startServer(t *testing.T) *server {
	if url := os.Getenv(urlVariable); url != "" {
		s := &server{t: t, client: redis.NewClient(expect.Must(redis.ParseURL(url))), key: "bloomsync-test:" + rand.Text()}
		t.Cleanup(func() { s.remove(); expect.OK(t, s.client.Close()) })
		return s
	}
	return startReplay(t)
}

func startReplay(t *testing.T) *server {
	s := &server{t: t, client: redis.NewClient(&redis.Options{Addr: "127.0.0.1:1"}), key: "filter", replay: &replay{chunk: 16 << 20}}
	s.client.AddHook(s.replay) // which answers everything, so nothing is dialled
	t.Cleanup(func() { expect.OK(t, s.client.Close()) })
	return s
}

func (s *server) install(r recording) {
	if s.replay != nil {
		s.replay.set(func(p *replay) { p.load(r) })
		return
	}
	loading := s.key + ":loading"
	for _, chunk := range r.Scandump {
		if chunk.Iter != 0 {
			expect.OK(s.t, s.client.BFLoadChunk(ctx, loading, chunk.Iter, chunk.Data).Err())
		}
	}
	expect.OK(s.t, s.client.Rename(ctx, loading, s.key).Err())
}

func (s *server) remove() {
	if s.replay != nil {
		s.replay.set(func(p *replay) { p.header = nil })
	} else {
		expect.OK(s.t, s.client.Del(ctx, s.key).Err())
	}
}

// onAdd tells a replay what BF.INSERT does: it takes that many more keys, and leaves r.
func (s *server) onAdd(takes int, r recording) {
	if s.replay != nil {
		s.replay.set(func(p *replay) { p.takes, p.afterAdd = takes, r })
	}
}

// replay is a hook that answers BF.SCANDUMP and BF.INSERT as the module does.
type replay struct {
	mu           sync.Mutex
	header, body []byte
	chunk        int
	linkEnds     []int // no chunk runs past one
	takes        int
	afterAdd     recording
	noScanDump   bool // as on valkey-bloom
}

type serverError string

func (e serverError) Error() string { return string(e) }
func (serverError) RedisError()     {}

func (p *replay) set(change func(*replay)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change(p)
}

func (p *replay) load(r recording) {
	p.header, p.body, p.linkEnds = r.Scandump[0].Data, r.body(), nil
	for _, chunk := range r.Scandump[1:] {
		p.linkEnds = append(p.linkEnds, int(chunk.Iter)-1)
	}
}

func (p *replay) scan(iterator int64) (redis.ScanDump, error) {
	switch at := int(iterator); {
	case p.noScanDump:
		return redis.ScanDump{}, serverError("ERR unknown command 'bf.scandump'")
	case p.header == nil:
		return redis.ScanDump{}, serverError("ERR not found")
	case at == 0:
		return redis.ScanDump{Iter: 1, Data: string(p.header)}, nil
	case at <= len(p.body):
		end := min(len(p.body), at-1+p.chunk)
		for _, linkEnd := range p.linkEnds {
			if linkEnd >= at {
				end = min(end, linkEnd)
			}
		}
		data := p.body[at-1 : end]
		return redis.ScanDump{Iter: iterator + int64(len(data)), Data: string(data)}, nil
	}
	return redis.ScanDump{}, nil
}

func (p *replay) answer(_ context.Context, cmd redis.Cmder) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch cmd := cmd.(type) {
	case *redis.ScanDumpCmd:
		dump, err := p.scan(cmd.Args()[2].(int64))
		cmd.SetVal(dump)
		cmd.SetErr(err)
	case *redis.Cmd:
		if p.header == nil {
			cmd.SetErr(serverError("ERR not found"))
			break
		}
		asked := max(0, len(cmd.Args())-4)
		replies := slices.Repeat([]any{true}, min(asked, p.takes))
		if p.takes -= len(replies); len(replies) < asked {
			replies = append(replies, serverError("ERR non scaling filter is full"))
		}
		cmd.SetVal(replies)
		p.load(p.afterAdd)
	}
	return cmd.Err()
}

func (*replay) DialHook(next redis.DialHook) redis.DialHook       { return next }
func (p *replay) ProcessHook(redis.ProcessHook) redis.ProcessHook { return p.answer }
func (p *replay) ProcessPipelineHook(redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error { return p.answer(ctx, cmds[0]) }
}
