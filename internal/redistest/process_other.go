//go:build !linux

package redistest

import "os/exec"

// DieWithParent does nothing: only Linux offers it.
func DieWithParent(*exec.Cmd) {}
