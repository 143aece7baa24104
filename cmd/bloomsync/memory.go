package main

import (
	"fmt"
	"os"
	"runtime/debug"
)

// spareMemory is what the command needs beside a filter.
const spareMemory = 48 << 20

// checkMemory fails before the work if there is not enough memory for a filter.
// The system would otherwise kill the process in the middle of it.
func checkMemory(bytes uint64) error {
	if available, known := availableMemory(); known && bytes+spareMemory > available {
		return fmt.Errorf("insufficient memory: filter requires %s, %s available", showSize(bytes+spareMemory), showSize(available))
	}
	return nil
}

// setSoftMemoryLimit makes the garbage collector run before memory is exhausted. By default garbage can grow as large as the filters.
func setSoftMemoryLimit() {
	if available, known := availableMemory(); known && os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(int64(max(spareMemory, available/10*9)))
	}
}
