//go:build !linux

package words

func checkAvailable(uint64) error { return nil }

// Prepare has nothing to ask of this system.
func Prepare(Array) {}
