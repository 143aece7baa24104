package main

import (
	"context"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

// bar shows progress in bytes on a terminal, once the work has proved long. As
// an io.Writer it counts, and fails when its context ends.
type bar struct {
	ctx         context.Context
	label       string
	done, total int64 // total is -1 if unknown
	showAt      time.Time
	shown       *progressbar.ProgressBar
}

// after is standard error from a time on. The bar runs from the start, to get its speed right.
type after time.Time

func (a after) Write(p []byte) (int, error) {
	if time.Now().Before(time.Time(a)) {
		return len(p), nil
	}
	return os.Stderr.Write(p)
}

func isTerminal(file *os.File) bool { return term.IsTerminal(int(file.Fd())) }

func newBar(ctx context.Context, label string, total int64) *bar {
	b := &bar{ctx: ctx, label: label, total: total}
	if isTerminal(os.Stderr) {
		b.showAt = time.Now().Add(300 * time.Millisecond)
	}
	return b
}

func (b *bar) Write(p []byte) (int, error) {
	b.set(b.done + int64(len(p)))
	return len(p), b.ctx.Err()
}

// report is for bloomsync.Progress.
func (b *bar) report(done, total uint64) {
	if int64(total) != b.total && b.shown != nil {
		b.shown.ChangeMax64(int64(total))
	}
	b.total = int64(total)
	b.set(int64(done))
}

func (b *bar) set(done int64) {
	if b.done = done; b.showAt.IsZero() {
		return
	}
	if b.shown == nil {
		b.shown = progressbar.NewOptions64(b.total, progressbar.OptionSetWriter(after(b.showAt)), progressbar.OptionSetDescription(b.label),
			progressbar.OptionShowBytes(true), progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionClearOnFinish(),
			progressbar.OptionSetWidth(25), progressbar.OptionSetSpinnerChangeInterval(0))
	}
	_ = b.shown.Set64(done) // a bar that cannot be drawn is no reason to stop
}

func (b *bar) close() {
	if b.showAt = (time.Time{}); b.shown != nil {
		_ = b.shown.Finish()
	}
}
