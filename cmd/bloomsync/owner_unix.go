//go:build unix

package main

import (
	"os"
	"syscall"
)

// copyOwner gives file as much of old's owner and group as this user may.
func copyOwner(file *os.File, old os.FileInfo) (hasSameGroup bool) {
	owner := old.Sys().(*syscall.Stat_t)
	if file.Chown(int(owner.Uid), int(owner.Gid)) == nil || file.Chown(-1, int(owner.Gid)) == nil {
		return true
	}
	info, err := file.Stat() // some file systems refuse every chown
	return err == nil && info.Sys().(*syscall.Stat_t).Gid == owner.Gid
}
