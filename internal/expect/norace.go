//go:build !race

package expect

// RaceEnabled reports whether the binary was built with the race detector.
const RaceEnabled = false
