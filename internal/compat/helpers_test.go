package compat

import (
	"archive/zip"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"net/rpc"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/bloomsync/bloomsync/internal/compat/testdata/peer"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// The commits of the releases. Both store format version 1.
const firstRelease, secondRelease = "3931f40", "a7b54d4"

// workerPaths builds each release at most once, in buildDirectory.
var (
	workerPaths = map[string]func() (string, error){
		firstRelease:  sync.OnceValues(func() (string, error) { return buildWorker(firstRelease) }),
		secondRelease: sync.OnceValues(func() (string, error) { return buildWorker(secondRelease) }),
	}
	buildDirectory string
)

func TestMain(m *testing.M) {
	buildDirectory = expect.Must(os.MkdirTemp("", "bloomsync-releases"))
	defer func() { _ = os.RemoveAll(buildDirectory) }()
	m.Run()
}

// buildRelease returns the path of the worker program, built against the release.
func buildRelease(t *testing.T, release string) string {
	if out, err := exec.Command("git", "cat-file", "-e", release+"^{commit}").CombinedOutput(); err != nil {
		report := t.Skipf
		if os.Getenv("CI") != "" {
			report = t.Fatalf
		}
		report("needs git and a clone whose history has version 1, commit %s: %v\n%s", release, err, out)
	}
	if release == firstRelease && strings.HasPrefix(redistest.Start(t).Info("server", "redis_version"), "6.") {
		t.Skip("version 1 needs Redis 7")
	}
	path, err := workerPaths[release]()
	expect.OK(t, err)
	return path
}

func buildWorker(release string) (path string, err error) {
	archive := exec.Command("git", "archive", "--format=zip", release)
	archive.Dir, archive.Stderr = "../..", os.Stderr
	zipped, err := archive.Output()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(buildDirectory, release)
	err = errors.Join(
		os.CopyFS(dir, expect.Must(zip.NewReader(bytes.NewReader(zipped), int64(len(zipped))))),
		os.RemoveAll(filepath.Join(dir, "internal/compat/testdata")),
		os.CopyFS(filepath.Join(dir, "internal/compat/testdata"), os.DirFS("testdata")))
	for _, name := range []string{"go.mod", "go.sum"} { // today's libraries are compiled already
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), expect.Must(os.ReadFile("../../"+name)), 0o600))
	}
	if err != nil {
		return "", err
	}
	// Without optimization, the release's own packages compile sooner.
	build := exec.Command("go", "build", "-buildvcs=false", "-gcflags=./...=-N -l -dwarf=false", "-ldflags=-w", "-o", "worker.exe", "./internal/compat/testdata/worker")
	build.Dir = dir
	build.Env = append(build.Environ(), "GOWORK=off")
	if out, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building release %s: %w\n%s", release, err, out)
	}
	return filepath.Join(dir, "worker.exe"), nil
}

// process is a Peer of one version.
type process struct {
	peer.Config
	t    *testing.T
	name string
	call func(peer.Request, *peer.Reply) error
	exit func() // ends the release's process, or closes the current code's handles
}

func startRelease(t *testing.T, worker string, config peer.Config) *process {
	cmd := exec.Command(worker)
	cmd.Stderr = os.Stderr
	redistest.DieWithParent(cmd)
	client := rpc.NewClient(struct {
		io.Reader
		io.WriteCloser
	}{expect.Must(cmd.StdoutPipe()), expect.Must(cmd.StdinPipe())})
	expect.OK(t, cmd.Start())
	exit := func() { _, _ = cmd.Process.Kill(), cmd.Wait() }
	t.Cleanup(exit)
	return &process{config, t, "the release", func(r peer.Request, reply *peer.Reply) error { return client.Call("Peer.Do", r, reply) }, exit}
}

func startCurrent(t *testing.T, config peer.Config) *process {
	s := &process{Config: config, t: t, name: "the current code", call: new(peer.Peer).Do}
	s.exit = func() { _, _ = s.try("close", nil) }
	t.Cleanup(func() {
		s.exit()
		_, _ = s.try("exit", nil)
	})
	return s
}

func (s *process) try(op string, keys []string) (reply peer.Reply, err error) {
	err = s.call(peer.Request{Op: op, Keys: keys, Config: s.Config}, &reply)
	if reply.Err != "" {
		err = errors.New(reply.Err)
	}
	if err != nil {
		err = fmt.Errorf("%s: %s: %w", s.name, op, err)
	}
	return reply, err
}

func (s *process) run(op string, keys ...string) peer.Reply {
	s.t.Helper()
	reply, err := s.try(op, keys)
	expect.OK(s.t, err)
	return reply
}

// checkRefusal returns nil if op fails with expected.
func (s *process) checkRefusal(op string, expected error) error {
	if reply, _ := s.try(op, []string{"refused"}); !slices.Contains(reply.Matches, expected.Error()) {
		return fmt.Errorf("%s: %s: got error %q, expected %q", s.name, op, reply.Err, expected.Error())
	}
	return nil
}

// listOperations returns op, and on a mirrored filter its counterpart through Remote.
func (s *process) listOperations(op string) []string {
	if s.Mirror {
		return []string{op, "remote " + op}
	}
	return []string{op}
}

// addKeys adds and flushes keys in small batches, through each handle in turn.
func (s *process) addKeys(keys []string) error {
	for i, batch := range slices.Collect(slices.Chunk(keys, 100)) {
		ops := s.listOperations("add")
		if _, err := s.try(ops[i%len(ops)], batch); err != nil {
			return err
		}
	}
	return nil
}

// maxFalsePositives is the most that n absent keys may give.
func (s *process) maxFalsePositives(n int) int {
	mean := s.Rate * float64(n)
	return int(mean + 6*math.Sqrt(mean) + 1)
}

// checkKeys returns nil if the handles and Load all find present and not absent.
func (s *process) checkKeys(present, absent []string) error {
	for _, op := range append(s.listOperations("test"), "load") {
		reply, err := s.try(op, slices.Concat(present, absent))
		if err != nil {
			return err
		}
		if i := slices.Index(reply.Answers[:len(present)], false); i >= 0 {
			return fmt.Errorf("%s: %s misses %s", s.name, op, present[i])
		}
		if n := expect.CountTrue(reply.Answers[len(present):]); n > s.maxFalsePositives(len(absent)) {
			return fmt.Errorf("%s: %s finds %d of %d absent keys; %+v", s.name, op, n, len(absent), s.run("verify").Info.Stats)
		}
	}
	return nil
}
