//go:build !amd64 || purego

package deadline

const hasCounter = false

func readCounter() uint64 { return 0 }
