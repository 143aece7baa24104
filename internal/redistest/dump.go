package redistest

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"time"
)

// Dump returns an RDB file of what the server holds now.
func (s *Server) Dump() []byte {
	s.t.Helper()
	// SAVE is refused while a replica is being sent a full copy.
	WaitUntil(s.t, settleLimit, func() error { return s.Admin.Save(context.Background()).Err() })
	dump, err := os.ReadFile(filepath.Join(s.dir, "dump.rdb"))
	check(s.t, err)
	return dump
}

// RestartFrom kills the server and starts it again from a Dump.
func (s *Server) RestartFrom(dump []byte) {
	s.t.Helper()
	s.Kill()
	check(s.t, os.WriteFile(filepath.Join(s.dir, "dump.rdb"), dump, 0o600))
	s.process = exec.Command(s.command[0], s.command[1:]...)
	s.process.Dir = s.dir
	DieWithParent(s.process)
	check(s.t, s.process.Start())
	WaitUntil(s.t, 20*time.Second, func() error { return s.Admin.Ping(context.Background()).Err() })
}
