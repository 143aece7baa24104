//go:build !purego

package deadline

const hasCounter = true

// readCounter returns the time-stamp counter.
func readCounter() uint64
