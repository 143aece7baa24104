//go:build !linux

package main

func availableMemory() (bytes uint64, known bool) { return 0, false }
