//go:build !purego

package probe

//go:noescape
func prefetch(lines []*Line)
