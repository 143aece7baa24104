//go:build !linux

package main

import "os"

func copyAttributes(file *os.File, _ string, _ os.FileInfo, mode os.FileMode) error {
	return file.Chmod(mode)
}
