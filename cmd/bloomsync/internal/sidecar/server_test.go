package sidecar

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
)

// anyName has a filter of 100 bytes for every name.
type anyName struct{ Store }

type idleFilter struct{ Filter }

func (anyName) Look(context.Context, string) (uint64, time.Duration, error) { return 100, 0, nil }
func (anyName) Open(context.Context, string, func(bloomsync.Stats)) (Filter, error) {
	return idleFilter{}, nil
}
func (idleFilter) HasUnstoredKeys() bool             { return false }
func (idleFilter) CheckStored(context.Context) error { return nil }
func (idleFilter) Close(context.Context) error       { return nil }

func TestOnlyIdleFiltersMakeRoom(t *testing.T) {
	for what, limits := range map[string]Config{"number": {MaxFilters: 3, MaxMemory: 1000}, "memory": {MaxFilters: 10, MaxMemory: 350}} {
		synctest.Test(t, func(t *testing.T) {
			limits.Store, limits.Required = anyName{}, []string{"required"}
			s := expect.Must(New(t.Context(), limits))
			open := func(name string) error { return expect.ErrorOf(s.open(t.Context(), []byte(name))) }
			expect.OK(t, open("busy"))
			expect.OK(t, open("idle"))
			time.Sleep(leastIdle - time.Second)
			if expect.OK(t, open("busy")); open("new") == nil {
				t.Errorf("%s: there is no limit", what)
			}
			time.Sleep(time.Second)
			expect.OK(t, open("new"))
			if s.entries["idle"] != nil || len(s.entries) != 3 || s.bytes.Load() != 300 {
				t.Errorf("%s: %v are open", what, s.entries)
			}
			expect.OK(t, s.close(t.Context()))
		})
	}
}

func TestLargeRequestsShareALimitAndStalledOnesEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := expect.Must(New(t.Context(), Config{Store: anyName{}}))
		s.budget.acquire(budgetBytes-4<<20, 0)
		begin := func() net.Conn {
			client, server := net.Pipe()
			go newConn(t.Context(), s, server).serve(context.Background())
			go func() { _, _ = fmt.Fprintf(client, "*2\r\n$4\r\nquit\r\n$%d\r\n%s", 1<<20, strings.Repeat("x", 1<<20)) }()
			synctest.Wait()
			return client
		}
		stalled := begin()
		if reply := string(expect.Must(io.ReadAll(begin()))); !strings.HasPrefix(reply, "-OOM") {
			t.Errorf("a second large request gets %q", reply)
		}
		expect.Must(io.ReadAll(stalled))
		synctest.Wait()
		third := begin()
		expect.Must(io.WriteString(third, "\r\n"))
		if reply := expect.Must(bufio.NewReader(third).ReadString('\n')); reply != "+OK\r\n" {
			t.Errorf("once the first has ended, another gets %q", reply)
		}
	})
}

func TestGuardedMetricsNeedThePassword(t *testing.T) {
	s := expect.Must(New(t.Context(), Config{Password: "secret"}))
	for password, want := range map[string]int{"": http.StatusUnauthorized, "secre": http.StatusUnauthorized, "secret": http.StatusOK} {
		request, response := httptest.NewRequest(http.MethodGet, "/metrics", nil), httptest.NewRecorder()
		request.SetBasicAuth("anyone", password)
		if s.Metrics(true).ServeHTTP(response, request); response.Code != want {
			t.Errorf("%q gives %d", password, response.Code)
		}
	}
}

func TestJoinedErrorsStayApartInAReply(t *testing.T) {
	c := &conn{Server: expect.Must(New(t.Context(), Config{Store: anyName{}, Redact: strings.Clone}))}
	if got, want := c.errorText(errors.Join(io.EOF, context.Canceled)), "ERR EOF; context canceled"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	expect.OK(t, c.close(t.Context()))
}

// lostStore opens filters whose keys it has lost, without their knowing yet.
type lostStore struct{ anyName }

type lostFilter struct{ idleFilter }

func (lostStore) Open(context.Context, string, func(bloomsync.Stats)) (Filter, error) {
	return lostFilter{}, nil
}
func (lostFilter) CheckStored(context.Context) error { return bloomsync.ErrMismatch }

func TestMakeRoom_KeepsIdleFilterThatStoreLacks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := expect.Must(New(t.Context(), Config{Store: lostStore{}, MaxFilters: 1, MaxMemory: 1000}))
		expect.Must(s.open(t.Context(), []byte("lost")))
		time.Sleep(2 * leastIdle)
		if _, err := s.open(t.Context(), []byte("new")); err == nil || s.entries["lost"] == nil {
			t.Errorf("error %v, open filters %v", err, s.entries)
		}
		expect.OK(t, s.close(t.Context()))
	})
}

func TestConn_CountsArgumentsAndReleasesMemoryWhenIdle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := expect.Must(New(t.Context(), Config{Store: anyName{}}))
		s.budget.acquire(budgetBytes-1<<20, 0)
		exchange := func(argCount int) (net.Conn, string) {
			client, server := net.Pipe()
			go newConn(t.Context(), s, server).serve(context.Background())
			go func() {
				_, _ = fmt.Fprintf(client, "*%d\r\n$4\r\ninfo\r\n%s", argCount+1, strings.Repeat("$0\r\n\r\n", argCount))
			}()
			return client, expect.Must(bufio.NewReader(client).ReadString('\n'))
		}
		refused, reply := exchange(40_000) // 240 kB on the wire
		if !strings.HasPrefix(reply, "-OOM") {
			t.Errorf("reply %q, expected OOM", reply)
		}
		idle, reply := exchange(20_000)
		if !strings.HasPrefix(reply, "$") {
			t.Errorf("reply %q, expected a bulk string", reply)
		}
		time.Sleep(2 * stallTimeout)
		if !s.budget.acquire(1<<20, 0) {
			t.Error("an idle connection holds part of the budget")
		}
		expect.Must(io.WriteString(idle, "quit\r\n"))
		expect.Must(io.ReadAll(idle))
		expect.OK(t, refused.Close())
	})
}
