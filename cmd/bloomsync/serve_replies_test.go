//go:build unix

package main

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// wantReplies plays testdata/replies.tsv, a request at a time and then as one pipeline.
func wantReplies(t *testing.T, addr string) {
	for protocol := 2; protocol <= 3; protocol++ {
		conn := expect.Must(net.Dial("tcp", addr))
		expect.OK(t, conn.SetDeadline(time.Now().Add(time.Minute)))
		replies := bufio.NewReader(conn)
		hello := fmt.Sprintf("hello %d\r\necho begin\r\n", protocol)
		expect.Must(io.WriteString(conn, hello))
		for expect.Must(replies.ReadString('\n')) != "begin\r\n" {
		}
		var requests, all strings.Builder
		for line := range strings.Lines(string(expect.Must(os.ReadFile("testdata/replies.tsv")))) {
			if line[0] == '#' {
				continue
			}
			fields := strings.Split(strings.TrimSpace(line), "\t")
			request, want, got := fields[0]+"\r\n", fields[min(protocol, len(fields))-1]+" ", ""
			expect.Must(io.WriteString(conn, request))
			for len(got) < len(want) && strings.HasPrefix(want, got) {
				got += strings.ReplaceAll(expect.Must(replies.ReadString('\n')), "\r\n", " ")
			}
			if got != want {
				t.Fatalf("RESP%d: %s gives %q, want %q", protocol, fields[0], got, want)
			}
			requests.WriteString(request)
			all.WriteString(want)
		}
		expect.OK(t, conn.Close())
		if _, got, _ := strings.Cut(converseRaw(t, addr, hello+requests.String()), "begin\r\n"); strings.ReplaceAll(got, "\r\n", " ") != all.String() {
			t.Errorf("RESP%d: as a pipeline the replies are\n%s", protocol, got)
		}
	}
}

func TestServeRepliesAsRedisBloomDoes(t *testing.T) {
	s, server := newShell(t), redistest.Start(t)
	wantReplies(t, s.serve("redis://"+server.Addr).addr)
	t.Run("the module still does", func(t *testing.T) {
		if server.Admin.BFExists(t.Context(), "f", "a").Err() != nil {
			t.Skipf("set %s to a Redis 8 with RedisBloom", redistest.BinaryVariable)
		}
		wantReplies(t, server.Addr)
	})
}

// TestServeWithClientsOfOtherLanguages skips those that are not installed; make clients installs them.
func TestServeWithClientsOfOtherLanguages(t *testing.T) {
	for client, c := range map[string]struct{ installed, run string }{
		"redis-cli": {"redis-cli --version", `cli="redis-cli -p $PORT"; export REDISCLI_AUTH=$PASSWORD
			[ "$(printf 'bf.add seen a\nbf.mexists seen a b\n' | $cli | xargs)" = "1 1 0" ] && [ "$($cli -3 --no-raw bf.exists seen a)" = "(true)" ] &&
			seq -f 'bf.add seen key%g' 1000 | $cli --pipe | grep 'errors: 0, replies: 1000'`},
		"redis-py":   {`${PYTHON:-python3} -c 'import redis'`, `${PYTHON:-python3} testdata/client.py`},
		"node-redis": {`cd testdata && node -e 'require("redis")'`, `node testdata/client.js`},
	} {
		t.Run(client, func(t *testing.T) {
			s := newShell(t)
			runScript := func(script string, env ...string) ([]byte, error) {
				cmd := s.newProcess("sh", "-c", script)
				cmd.Dir, cmd.Env = "", append(cmd.Env, env...)
				return cmd.CombinedOutput()
			}
			if out, err := runScript(c.installed); err != nil && os.Getenv("ALL_CLIENTS") == "" {
				t.Skipf("it is not installed: %.200s", out)
			}
			s.env = []string{servePasswordVariable + "=secret"}
			_, port, _ := net.SplitHostPort(s.serve("redis://"+redistest.Start(t).Addr, "-r", "1e-6").addr)
			if out, err := runScript(c.run, "PORT="+port, "PASSWORD=secret"); err != nil {
				t.Fatalf("%v: %s", err, out)
			}
		})
	}
}
