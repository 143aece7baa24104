package redistest

import (
	"fmt"
	"slices"
)

// Program is a T for code that is not a test. It fails by panicking, so that a
// deferred Close still stops the servers.
type Program struct{ cleanups []func() }

// Helper does nothing.
func (*Program) Helper() {}

// Cleanup has Close call f.
func (p *Program) Cleanup(f func()) { p.cleanups = append(p.cleanups, f) }

// Fatalf panics.
func (*Program) Fatalf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }

// Skipf panics.
func (p *Program) Skipf(format string, args ...any) { p.Fatalf(format, args...) }

// Close runs the cleanups, the last first.
func (p *Program) Close() {
	for _, f := range slices.Backward(p.cleanups) {
		f()
	}
	p.cleanups = nil
}
