//go:build !arm64 || purego

package probe

// prefetch has no instruction in Go, but independent loads overlap as well.
func prefetch(lines []*Line) {
	for _, line := range lines {
		line[0].Load()
	}
}
