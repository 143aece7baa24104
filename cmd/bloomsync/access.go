package main

import (
	"fmt"
	"os"
)

// copyAccess gives file, which will replace the file at oldPath, that file's owner, mode, ACL and extended attributes.
func copyAccess(file *os.File, oldPath string, old os.FileInfo) error {
	mode := old.Mode().Perm()
	if !copyOwner(file, old) {
		mode &^= 0o070 &^ (mode << 3) // the new group must not gain what only the old one had
	}
	if err := copyAttributes(file, oldPath, old, mode); err != nil {
		return fmt.Errorf("cannot preserve access to the file: %w", err)
	}
	return nil
}
