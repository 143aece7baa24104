//go:build unix

package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// runningServe is bloomsync serve, and a client that does not retry.
type runningServe struct {
	*redis.Client
	t             *testing.T
	process       *exec.Cmd
	addr, metrics string
}

func (s *shell) serve(args ...string) *runningServe {
	s.t.Helper()
	return s.startServe(s.command(append([]string{"serve", "--listen", "127.0.0.1:0"}, args...)...))
}

func (s *shell) startServe(process *exec.Cmd) *runningServe {
	s.t.Helper()
	r := &runningServe{t: s.t, process: process}
	messages := bufio.NewReader(expect.Must(r.process.StderrPipe()))
	expect.OK(s.t, r.process.Start())
	s.t.Cleanup(func() { _, _ = r.process.Process.Kill(), r.process.Wait() })
	for r.addr == "" {
		line, err := messages.ReadString('\n')
		if _, addr, found := strings.Cut(strings.TrimSpace(line), "metrics on "); found {
			r.metrics = addr
		} else if _, r.addr, found = strings.Cut(strings.TrimSpace(line), "serving on "); !found {
			s.t.Fatalf("%q: %s %v", process.Args, line, err)
		}
	}
	go func() { _, _ = io.Copy(io.Discard, messages) }()
	r.Client = redistest.NewClient(s.t, &redis.Options{Addr: r.addr, MaxRetries: -1, ReadTimeout: time.Minute, WriteTimeout: time.Minute})
	return r
}

func words(command string) (args []any) {
	for word := range strings.FieldsSeq(command) {
		args = append(args, word)
	}
	return args
}

// answers returns an error unless the reply to command, as fmt prints it, contains want.
func (r *runningServe) answers(command, want string) error {
	reply, err := r.Do(r.t.Context(), words(command)...).Result()
	if err != nil {
		reply = err
	}
	if got := fmt.Sprint(reply); !strings.Contains(got, want) || err != nil && want == "" {
		return fmt.Errorf("%.80s gives %.200s, want %s", command, got, want)
	}
	return nil
}

// wants takes commands and replies in turn.
func (r *runningServe) wants(script ...string) {
	r.t.Helper()
	for pair := range slices.Chunk(script, 2) {
		expect.OK(r.t, r.answers(pair[0], pair[1]))
	}
}

func (r *runningServe) soonWants(command, want string) {
	r.t.Helper()
	redistest.WaitUntil(r.t, 30*time.Second, func() error { return r.answers(command, want) })
}

// onBothStores runs test with the argument that serves a Redis, and with one that serves a folder.
func onBothStores(t *testing.T, test func(t *testing.T, s *shell, store string)) {
	t.Parallel()
	t.Run("Redis", func(t *testing.T) { test(t, newShell(t), "redis://"+redistest.Start(t).Addr) })
	t.Run("folder", func(t *testing.T) { test(t, newShell(t), ".") })
}

func TestServeHasOneWinnerAndStoresBeforeItReplies(t *testing.T) {
	onBothStores(t, func(t *testing.T, s *shell, store string) {
		sidecars, keys := []*runningServe{s.serve(store, "-r", "1e-9"), s.serve(store, "-r", "1e-9")}, expect.Named("key", 2000)
		var wg sync.WaitGroup
		replies := make([][]redis.Cmder, 6)
		for i := range replies {
			wg.Go(func() {
				for batch := range slices.Chunk(keys, 40+i*i*10) {
					commands, _ := sidecars[i%2].Pipelined(t.Context(), func(p redis.Pipeliner) error {
						for _, key := range batch {
							p.BFAdd(t.Context(), "seen", key)
						}
						return nil
					})
					replies[i] = append(replies[i], commands...)
				}
			})
		}
		wg.Wait()
		for k, key := range keys {
			winners := 0
			for i := range replies {
				won, err := replies[i][k].(*redis.BoolCmd).Result()
				if expect.OK(t, err); won {
					winners++
				}
			}
			if winners != 1 {
				t.Fatalf("%s has %d winners", key, winners)
			}
		}
		for _, sidecar := range sidecars {
			expect.OK(t, sidecar.process.Process.Kill())
		}
		s.prints("2000\n", lines("key", 2000), "test", "-c", map[bool]string{true: "seen.bloom", false: store + "/seen"}[store == "."])
	})
}

func TestServeFollowsWhatOthersDo(t *testing.T) {
	onBothStores(t, func(_ *testing.T, s *shell, store string) {
		filter, r := map[bool]string{true: "f.bloom", false: store + "/f"}[store == "."], s.serve(store, "--fresh")
		r.wants("bf.exists f a", "false")
		s.ok("a", "build", filter, "-n", "100", "-r", "1e-6")
		r.wants("bf.mexists f a b", "[true false]")
		s.ok("b", "add", filter)
		r.wants("bf.exists f b", "true")

		s.ok("Upper", "build", filter, "-f", "--change-keys", "--fold-case", "-n", "100", "-r", "1e-6")
		r.soonWants("bf.mexists f UPPER a", "[true false]")
		s.ok("7", "build", filter, "-f", "--change-keys", "--integers", "-n", "100", "-r", "1e-6")
		r.soonWants("bf.mexists f 007 8", "[true false]")
		r.wants("bf.madd f 9 x", `holds integers: "x" is not`, "bf.exists f 9", "false")
		if got := converseRaw(s.t, r.addr, "bf.add f 9\r\nbf.add f x\r\nbf.add f 10\r\n"); !strings.HasPrefix(got, ":1\r\n-ERR") || !strings.HasSuffix(got, ":1\r\n") {
			s.t.Errorf("a bad item in a pipeline gives %q", got)
		}

		s.ok("", "delete", filter)
		r.soonWants("bf.exists f 7", "false")
		r.wants("bf.add f text", "true")
		s.prints("text\n", "text", "test", filter)
	})
}

func TestServeNeverSaysANoThatItCannotTrust(t *testing.T) {
	s, server := newShell(t), redistest.Start(t)
	proxy, url := server.Proxy(), "redis://"+server.Addr+"/"
	for _, name := range []string{"users", "open", "unopened", "damaged"} {
		s.ok("ann", "build", url+name, "-n", "100", "-r", "1e-6")
	}
	server.Do("del", server.Keys("bloomsync:damaged:*")[0])
	s.fails("not found", "", "serve", url+"typo", "-l", "127.0.0.1:0")
	r := s.serve("redis://"+proxy.Addr, "redis://"+proxy.Addr+"/users")
	r.wants("bf.exists open ann", "true", "bf.exists damaged ann", "ERR", "del users", "1", "bf.exists users ann", "not found", "bf.add users ann", "not found")

	server.Do("flushall")
	redistest.WaitUntil(t, 30*time.Second, func() error { return expect.ErrorOf(bloomsync.Load[string](t.Context(), server.Admin, "open")) })
	r.soonWants("bf.mexists open ann bob", "[true false]")
	if proxy.Cut(); testing.Short() {
		return
	}
	r.wants("bf.exists unopened ann", "TRYAGAIN", "bf.add open carl", "not known to be current")
	r.soonWants("bf.mexists open ann bob", "TRYAGAIN")
	r.wants("bf.exists open ann", "true")
	proxy.Heal()
	r.soonWants("bf.exists open bob", "false")
}

func TestServeDoesNotAnswerAnAddFromAFilterThatIsGone(t *testing.T) {
	s, server := newShell(t), redistest.Start(t)
	server.Do("acl", "setuser", "deaf", "on", ">word", "~*", "+@all", "resetchannels") // so it hears of a change only when it polls
	r := s.serve("redis://deaf:word@" + server.Addr)
	for range 3 {
		r.wants("bf.add f Key", "true")
		expect.OK(t, bloomsync.Replace(t.Context(), server.Admin, "f", expect.Must(bloomsync.New[string](100, 1e-6))))
	}
	s.ok("other", "build", "redis://"+server.Addr+"/f", "-f", "--change-keys", "--fold-case", "-n", "100", "-r", "1e-6")
	r.wants("bf.add f UPPER", "true", "bf.mexists f UPPER upper", "[true true]")
}

func TestServeReadsOnWhileItsRepliesAreUnread(t *testing.T) {
	expect.SkipIfShort(t, "it runs many processes or waits for timeouts")
	r, requests := newShell(t).serve("."), 1_000_000
	conn := expect.Must(net.Dial("tcp", r.addr)).(*net.TCPConn)
	expect.OK(t, errors.Join(conn.SetReadBuffer(1<<16), conn.SetDeadline(time.Now().Add(25*time.Second))))
	echo := "*2\r\n$4\r\necho\r\n$20\r\n" + strings.Repeat("x", 20) + "\r\n"
	expect.Must(io.WriteString(conn, strings.Repeat(echo, requests)+"quit\r\n"))
	if got := string(expect.Must(io.ReadAll(conn))); got != strings.Repeat(echo[strings.Index(echo, "$20"):], requests)+"+OK\r\n" {
		t.Errorf("the replies have %d bytes", len(got))
	}
	expect.OK(t, conn.Close())
}

func TestServeFiles(t *testing.T) {
	s := newShell(t)
	s.ok("a", "build", "list.bloom", "-n", "100", "-r", "1e-6")
	named, folder := s.serve("list.bloom", "--read-only"), s.serve(".")
	named.wants("bf.exists list a", "true", "bf.add list b", "--read-only", "bf.exists other a", "not one of", "bf.exists list.bloom a", "without its .bloom")
	folder.wants("bf.add ../escaped a", "cannot be a file's name", "expire list 10", "cannot expire", "ttl list", "-1", "bf.add list b", "true")
	named.wants("bf.exists list b", "true")

	path := filepath.Join(s.dir, "list.bloom")
	expect.OK(t, os.Chmod(path, 0o400))
	folder.wants("bf.add list c", "read-only", "bf.add list c", "read-only", "bf.exists list c", "false")
	expect.OK(t, os.Chmod(path, 0o600))
	expect.OK(t, os.MkdirAll(filepath.Join(s.dir, scratchName("list.bloom")+partialSuffix, "in the way"), 0o700))
	folder.wants("bf.add list c", "ERR", "bf.add list c", "ERR", "bf.exists list c", "false")

	s.write("list.bloom", s.read("list.bloom")[:100])
	named.wants("bf.exists list a", "cut short")
	expect.OK(t, os.Remove(path))
	named.wants("bf.exists list a", "not found")
}

func TestServeNeedsAPasswordOffLoopback(t *testing.T) {
	s := newShell(t)
	s.fails(servePasswordVariable, "", "serve", ".", "--listen", ":0")
	s.fails(servePasswordVariable, "", "serve", ".", "--listen", "127.0.0.1:0", "--metrics", "0.0.0.0:0")
	s.fails("want an address", "", "serve", ".", "--listen", "6390")
	s.env = []string{servePasswordVariable + "=hunter2"}
	r := s.serve(".")
	got := converseRaw(t, r.addr, "bf.add f a\r\nhello 3\r\nauth hunter\r\nauht hunter2\r\nauth other hunter2\r\nauth hunter2\r\nbf.add f a\r\n")
	if strings.Count(got, "-NOAUTH") != 2 || strings.Count(got, "-WRONGPASS") != 2 || !strings.HasSuffix(got, "+OK\r\n:1\r\n") || strings.Contains(got, "hunter") {
		t.Errorf("it answers %q", got)
	}
	if got := converseRaw(t, r.addr, "*1\r\n$100000\r\n"); !strings.Contains(got, "16384 bytes") {
		t.Errorf("a stranger's large request gives %q", got)
	}
	for _, protocol := range []int{2, 3} {
		client := redistest.NewClient(t, &redis.Options{Addr: r.addr, Password: "hunter2", Protocol: protocol, ClientName: "app"})
		if !expect.Must(client.BFExists(t.Context(), "f", "a").Result()) || expect.Must(client.BFInfo(t.Context(), "f").Result()).Capacity != 100 {
			t.Errorf("RESP%d finds another filter", protocol)
		}
	}
}

func TestServeLimits(t *testing.T) {
	s := newShell(t)
	r := s.serve(".", "--max-filters", "2", "--max-memory", "20kB", "--max-clients", "3")
	r.wants("bf.reserve large 0.01 100000", "--max-memory", "bf.add a x", "true", "bf.add b x", "true", "bf.add c x", "--max-filters", "exists c large", "0")
	r.wants("bf.madd a "+lines("key", 30_000), "", "bf.add a more", "OOM", "bf.exists a key:7", "true", "del a", "1", "bf.add c x", "true")
	for request, want := range map[string]string{
		"*1\r\n$9223372036854775807\r\n": "67108864 bytes", "*9223372036854775807\r\n": "arguments", "*1\r\n$-5\r\n": "invalid bulk length",
		strings.Repeat("x", 100_000): "too big", "POST / HTTP/1.1\r\nbf.add b posted\r\n": "unknown command",
	} {
		redistest.WaitUntil(t, 10*time.Second, func() error { // the last connection may still count
			if got := converseRaw(t, r.addr, request); !strings.Contains(got, want) || strings.Count(got, "\n") != 1 {
				return fmt.Errorf("%.40q gives %q", request, got)
			}
			return nil
		})
	}
	r.wants("bf.exists b posted", "false", "bf.exists b "+strings.Repeat("x", 20<<20), "false")
	for range 3 {
		defer expect.Must(net.Dial("tcp", r.addr)).Close() //nolint:errcheck // nothing was sent
	}
	if got := converseRaw(t, r.addr, "ping\r\n"); got != "-ERR max number of clients reached\r\n" {
		t.Errorf("one client too many gets %q", got)
	}
}

func TestServeStopsCleanlyAndHasMetrics(t *testing.T) {
	expect.SkipIfShort(t, "it runs many processes or waits for timeouts")
	s, proxy := newShell(t), redistest.Start(t).Proxy()
	url, socket := "redis://"+proxy.Addr, filepath.Join(expect.Must(os.MkdirTemp("", "")), "s") // a test's own folder has too long a path
	defer os.RemoveAll(filepath.Dir(socket))                                                    //nolint:errcheck // it is temporary
	killed := s.serve(url, "-l", socket)
	s.fails("in use", "", "serve", url, "-l", socket)
	_, _ = killed.process.Process.Kill(), killed.process.Wait()
	r := s.serve(url, "-l", socket, "--metrics", "127.0.0.1:0")
	r.wants(`bf.add a"b x`, "true")

	response, err := http.Get("http://" + r.metrics + "/metrics")
	expect.OK(t, err)
	page := string(expect.Must(io.ReadAll(response.Body)))
	expect.OK(t, response.Body.Close())
	for _, want := range []string{`bloomsync_live{filter="a\"b"} 1`, `bloomsync_estimated_keys{filter="a\"b"} 1`, "bloomsync_serve_clients 1"} {
		if !strings.Contains(page, want+"\n") {
			t.Errorf("no %s in\n%s", want, page)
		}
	}

	proxy.Slow(200 * time.Millisecond)
	client := expect.Must(net.Dial("unix", socket))
	expect.Must(io.WriteString(client, "ping\r\n"))
	replies := bufio.NewReader(client)
	expect.Must(replies.ReadString('\n'))
	expect.Must(io.WriteString(client, "bf.add new last\r\n"))
	redistest.WaitUntil(t, 10*time.Second, func() error { return r.answers(`exists new`, "1") })
	proxy.Slow(0)
	expect.OK(t, r.process.Process.Signal(syscall.SIGTERM))
	if rest := string(expect.Must(io.ReadAll(replies))); rest != ":1\r\n" {
		t.Errorf("the add in progress gets %q", rest)
	}
	expect.OK(t, r.process.Wait())
	if _, err := os.Stat(socket); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the socket is left: %v", err)
	}
	s.prints("last\n", "last", "test", url+"/new")
}

// converseRaw sends requests and returns every byte of the replies.
func converseRaw(t *testing.T, addr, requests string) string {
	conn := expect.Must(net.Dial("tcp", addr)).(*net.TCPConn)
	defer func() { _ = conn.Close() }()
	expect.OK(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	expect.Must(io.WriteString(conn, requests))
	expect.OK(t, conn.CloseWrite())
	return string(expect.Must(io.ReadAll(conn)))
}
