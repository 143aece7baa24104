package pipe

import "sync"

// Progress adds up the bytes of a transfer. A nil Progress counts nothing.
type Progress struct {
	report      func(done, total uint64)
	mu          sync.Mutex
	done, total uint64
}

// NewProgress returns nil if report is nil.
func NewProgress(report func(done, total uint64)) *Progress {
	if report == nil {
		return nil
	}
	return &Progress{report: report}
}

// Expect announces bytes more than have been done.
func (p *Progress) Expect(bytes uint64) {
	if p != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.total = p.done + bytes
	}
}

// Add reports bytes that have been moved.
func (p *Progress) Add(bytes int) {
	if p != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.done += uint64(bytes)
		p.total = max(p.total, p.done)
		p.report(p.done, p.total)
	}
}
