package redistest

import (
	"os/exec"
	"syscall"
)

// DieWithParent keeps a test that crashes from leaving cmd running.
func DieWithParent(cmd *exec.Cmd) { cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }
