package main

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

const byFilter, byDatabase = "404 no such user, says the filter", "404 no such user, says the database"

// The test binary is the service too.
func TestMain(m *testing.M) {
	if os.Getenv("GUARDEDHTTP_SERVE") != "" {
		main()
	}
	os.Exit(m.Run())
}

// instance is one process of the service.
type instance struct {
	t       *testing.T
	address string
	flags   []string
	log     *os.File
	process *exec.Cmd
}

func newInstance(t *testing.T, flags ...string) *instance {
	free := expect.Must(net.Listen("tcp", "127.0.0.1:0"))
	i := &instance{t: t, address: free.Addr().String(), flags: flags, log: expect.Must(os.Create(filepath.Join(t.TempDir(), "log")))}
	expect.OK(t, free.Close())
	t.Cleanup(func() {
		i.kill()
		expect.OK(t, i.log.Close())
	})
	i.start()
	return i
}

func (i *instance) start() {
	i.process = exec.Command(os.Args[0], append([]string{"-listen", i.address}, i.flags...)...)
	i.process.Env, i.process.Stderr = append(os.Environ(), "GUARDEDHTTP_SERVE=1"), i.log
	redistest.DieWithParent(i.process)
	expect.OK(i.t, i.process.Start())
}

func (i *instance) kill() { _, _ = i.process.Process.Kill(), i.process.Wait() }

func (i *instance) logged() string { return string(expect.Must(os.ReadFile(i.log.Name()))) }

// awaitGuarding returns when the filter answers.
func (i *instance) awaitGuarding() {
	i.t.Helper()
	redistest.WaitUntil(i.t, time.Minute, func() error {
		if got := i.request(http.MethodGet, fmt.Sprint("probe", time.Now().UnixNano())); got != byFilter {
			log := i.logged()
			return errors.New(got + "\n" + log[max(0, len(log)-2000):])
		}
		return nil
	})
}

var client = &http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{MaxIdleConnsPerHost: 32}}

// request returns the status and the body, or an error's text.
func (i *instance) request(method, path string) string {
	response, err := client.Do(expect.Must(http.NewRequest(method, "http://"+i.address+"/users/"+path, nil)))
	if err != nil {
		return err.Error()
	}
	body, err := io.ReadAll(response.Body)
	if err := errors.Join(err, response.Body.Close()); err != nil {
		return err.Error()
	}
	return strings.TrimSpace(fmt.Sprint(response.StatusCode, " ", string(body)))
}

func TestTwoInstances(t *testing.T) {
	flags := []string{"-redis", redistest.Start(t).Addr, "-db", filepath.Join(t.TempDir(), "users.db?_pragma=busy_timeout(5000)")}
	a, b := newInstance(t, flags...), newInstance(t, flags...)
	a.awaitGuarding()
	b.awaitGuarding()
	for _, step := range []struct {
		at                 *instance
		method, path, want string
	}{
		{b, http.MethodGet, "ann", byFilter},
		{a, http.MethodPut, "ann?bio=Hello", "200 saved"},
		{b, http.MethodGet, "ann", "200 Hello"},
		{b, http.MethodPut, "ann?bio=Again", "200 saved"},
		{a, http.MethodGet, "ann", "200 Again"},
		{a, http.MethodDelete, "ann", "200 deleted"},
		{b, http.MethodGet, "ann", byDatabase},
	} {
		if got := step.at.request(step.method, step.path); got != step.want {
			t.Errorf("%s %s: got %q, want %q", step.method, step.path, got, step.want)
		}
	}
}
