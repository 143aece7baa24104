//go:build linux

package main

import (
	"database/sql"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// startPostgres starts a server on a Unix socket of its own, and returns its URL.
func startPostgres(t *testing.T) (url string, db *sql.DB) {
	initdb, err := exec.LookPath("initdb")
	if debian, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb"); len(debian) > 0 && err != nil {
		initdb, err = debian[0], nil
	}
	expect.OK(t, err)
	dir := expect.Must(os.MkdirTemp("", "guardedhttp"))
	t.Cleanup(func() { expect.OK(t, os.RemoveAll(dir)) })
	attributes := &syscall.SysProcAttr{Pdeathsig: syscall.SIGQUIT}
	if os.Geteuid() == 0 { // PostgreSQL refuses to run as root
		const nobody = 65534
		attributes.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
		expect.OK(t, os.Chown(dir, nobody, nobody))
	}
	command := func(program string, args ...string) *exec.Cmd {
		cmd := exec.Command(filepath.Join(filepath.Dir(initdb), program), args...)
		cmd.Dir, cmd.SysProcAttr = dir, attributes
		return cmd
	}
	if out, err := command("initdb", "-D", "data", "-U", "app", "-A", "trust", "--no-sync").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	server := command("postgres", "-D", "data", "-k", dir, "-c", "listen_addresses=", "-c", "fsync=off")
	expect.OK(t, server.Start())
	t.Cleanup(func() { _, _ = server.Process.Signal(syscall.SIGQUIT), server.Wait() })
	url = "postgres://app@/postgres?host=" + dir
	db = expect.Must(sql.Open("pgx", url))
	t.Cleanup(func() { expect.OK(t, db.Close()) })
	redistest.WaitUntil(t, time.Minute, db.Ping)
	return url, db
}
