//go:build !unix

package main

import "os"

func copyOwner(*os.File, os.FileInfo) (hasSameGroup bool) { return true }
