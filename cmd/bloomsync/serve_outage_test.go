//go:build unix

package main

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// rawClient is a connection to serve that sends requests without reading their replies.
type rawClient struct {
	net.Conn
	t       *testing.T
	replies *bufio.Reader
}

func dialRawClient(t *testing.T, addr string) *rawClient {
	conn := expect.Must(net.Dial("tcp", addr))
	t.Cleanup(func() { _ = conn.Close() })
	expect.OK(t, conn.SetDeadline(time.Now().Add(processTimeout)))
	return &rawClient{conn, t, bufio.NewReader(conn)}
}

func (c *rawClient) send(requests string) { expect.Must(io.WriteString(c, requests)) }

func (c *rawClient) assertReply(expected string) {
	c.t.Helper()
	if line, err := c.replies.ReadString('\n'); !strings.Contains(line, expected) {
		c.t.Fatalf("reply %q (error %v), expected %q", line, err, expected)
	}
}

func TestServe_KeepsCopyThatRedisLacks(t *testing.T) {
	for _, flag := range []string{"--read-only=false", "--read-only"} {
		t.Run(flag, func(t *testing.T) {
			s, server := newShell(t), redistest.Start(t)
			proxy, url := server.Proxy(), "redis://"+server.Addr
			s.ok("ann", "build", url+"/users", "-n", "100", "-r", "1e-9")
			holder := s.serve("redis://"+proxy.Addr, "--fresh", flag)
			holder.wants("bf.exists users ann", "true")

			proxy.Cut() // so that the holder cannot repair the filter first
			server.Do("flushall")
			s.serve(url).wants("bf.add users bob", "true")
			proxy.Heal()
			redistest.WaitUntil(t, 30*time.Second, func() error {
				holder.wants("bf.exists users ann", "true")
				return holder.answers("bf.exists users carl", "Redis has lost keys")
			})
			holder.wants("bf.add users carl", "ERR", "bf.card users", "Redis has lost keys", "bf.exists users ann", "true")

			s.ok("dan", "build", url+"/users", "--replace", "-n", "100", "-r", "1e-6")
			holder.soonWants("bf.mexists users ann dan", "[false true]")
		})
	}
}

func TestServe_RepairsBeforeItTreatsOpenFilterAsMissing(t *testing.T) {
	s, server := newShell(t), redistest.Start(t)
	r := s.serve("redis://" + server.Addr)
	r.wants("bf.reserve users 1e-9 100", "OK", "bf.add users ann", "true")
	for _, exchange := range [][]string{{"bf.reserve users 0.01 100", "item exists"}, {"exists users", "1"}} {
		server.Do("flushall")
		r.wants(exchange...)
		s.prints("ann\n", "ann", "test", "redis://"+server.Addr+"/users")
	}
}

func TestServe_SendsReadyRepliesWhileCommandWaits(t *testing.T) {
	s, proxy := newShell(t), redistest.Start(t).Proxy()
	r := s.serve("redis://"+proxy.Addr, "-r", "1e-9")
	r.wants("bf.add f present", "true")
	proxy.Cut()
	client := dialRawClient(t, r.addr)
	client.send("bf.exists f present\r\nbf.madd f new\r\n")
	client.assertReply(":1")
	proxy.Heal() // the add succeeds only if the lookup's reply came before the add's timeout
	client.assertReply("*1")
	client.assertReply(":1")
}

func TestServe_OutageCostsPipelineOneTimeout(t *testing.T) {
	expect.SkipIfShort(t, "it runs many processes or waits for timeouts")
	s, server := newShell(t), redistest.Start(t)
	proxy := server.Proxy()
	s.ok("a", "build", "list.bloom", "-n", "100", "-r", "1e-9")
	r := s.serve("redis://"+proxy.Addr, "list.bloom", "-r", "1e-9")
	const filterCount = 8
	var pipeline strings.Builder
	for i := range filterCount {
		r.wants(fmt.Sprintf("bf.add f%d present", i), "true")
		fmt.Fprintf(&pipeline, "bf.madd f%d %s\r\n", i, strings.Join(expect.Named("key", 900), " ")) // more than one read
	}
	proxy.Cut()
	client := dialRawClient(t, r.addr)
	client.send(pipeline.String() + "bf.exists f0 present\r\nbf.add list b\r\n")
	client.assertReply("not known to be current")
	proxy.Heal() // an add that waited for its own timeout would now succeed
	for range filterCount - 1 {
		client.assertReply("-TRYAGAIN")
	}
	client.assertReply(":1")
	client.assertReply(":1")

	client.send("bf.add f1 key:0\r\n") // the failed add was never sent, and a new request waits for Redis again
	client.assertReply(":1")
}

func TestServe_DisconnectCancelsWaitingCommands(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("requires POLLRDHUP")
	}
	onBothStores(t, func(t *testing.T, s *shell, store string) {
		var unblock func()
		if store == "." {
			lockHolder := s.converse("dedupe", "f.bloom", "-n", "100")
			s.ok("present", "build", "other.bloom")
			lockHolder.exchange("present\n", "present\n")
			s.write("f.bloom", s.read("other.bloom"))
			unblock = func() { expect.OK(t, lockHolder.in.Close()) }
		} else {
			admin := redistest.NewClient(t, expect.Must(redis.ParseURL(store)))
			expect.OK(t, bloomsync.Save(t.Context(), admin, "f", expect.Must(bloomsync.New[string](100, 1e-9))))
			expect.OK(t, admin.ConfigSet(t.Context(), "maxmemory", "1").Err())
			unblock = func() { expect.OK(t, admin.ConfigSet(t.Context(), "maxmemory", "0").Err()) }
		}
		defer unblock()
		r := s.serve(store)
		r.wants("bf.exists f absent", "")
		for range 3 {
			client := dialRawClient(t, r.addr)
			client.send("ping\r\n")
			client.assertReply("PONG")
			client.send(strings.Repeat("bf.madd f "+strings.Repeat("x", 1000)+"\r\n", 8))
			expect.OK(t, client.Close())
		}
		// Without cancellation the first add alone waits for 10 s.
		for deadline := time.Now().Add(8 * time.Second); r.answers("info", "connected_clients:1\r") != nil; time.Sleep(20 * time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatal("disconnected clients still count as connected")
			}
		}
	})
}

// The catalog closes an idle filter only if CheckStored returns nil.
func TestServedReplica_CheckStoredFailsWhileRedisLacksKeys(t *testing.T) {
	for name, c := range map[string]struct {
		readOnly, isRepaired bool
		recreatedRate        float64
	}{"another digest width": {false, false, 0.01}, "read-only": {true, false, 1e-9}, "repairable": {false, true, 1e-9}} {
		t.Run(name, func(t *testing.T) {
			s, server := newShell(t), redistest.Start(t)
			proxy, url := server.Proxy(), "redis://"+server.Addr+"/f"
			s.ok("ann", "build", url, "-n", "100", "-r", "1e-9")
			location := place{label: "f", rdb: proxy.Client(), name: "f"}
			f := expect.Must(openReplica(t.Context(), &served{readOnly: c.readOnly}, location, textKeys, func(bloomsync.Stats) {}))
			defer func() { _ = f.Close(t.Context()) }()
			expect.OK(t, f.CheckStored(t.Context()))

			proxy.Cut()
			server.Do("flushall")
			s.ok("bob", "build", url, "-n", "100", "-r", fmt.Sprint(c.recreatedRate))
			proxy.Heal()
			if err := f.CheckStored(t.Context()); (err == nil) != c.isRepaired {
				t.Fatalf("CheckStored returned %v", err)
			} else if c.isRepaired {
				s.prints("ann\n", "ann", "test", url)
			}
			s.ok("", "delete", url)
			expect.OK(t, f.CheckStored(t.Context()))
		})
	}
}
