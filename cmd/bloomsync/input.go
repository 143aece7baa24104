package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
)

// input is the keys that a command is given.
type input struct {
	format  *format
	flagged []string
	lists   []list
}

type list struct {
	name string
	file *os.File
}

// openInput opens all lists at once, so that a missing one fails before any work.
func openInput(f *format, flagged, paths []string) (in input, err error) {
	if err := f.check(); err != nil {
		return in, err
	}
	if in.format, in.flagged = f, flagged; len(flagged)+len(paths) == 0 {
		paths = []string{"-"}
	}
	for _, path := range paths {
		l := list{"standard input", os.Stdin}
		if path != "-" {
			if l.name, err = path, f.checkName(path); err != nil {
				return in, err
			}
			if l.file, err = os.Open(path); err != nil {
				return in, err
			}
		}
		in.lists = append(in.lists, l)
	}
	return in, nil
}

// size returns -1 if a list is a pipe.
func (in input) size() (total int64) {
	for _, l := range in.lists {
		size := sizeOf(l.file)
		if size < 0 {
			return -1
		}
		total += size
	}
	return total
}

// each calls visit on all keys, in order. A block is handed over as soon as its
// lines have arrived, so a slow pipe is answered line by line. With an empty
// label no progress is shown.
func (in input) each(ctx context.Context, label string, visit func(*block) error) error {
	x := &extractor{format: in.format}
	handle := func(b *block) error {
		if err := x.extract(b); err != nil {
			return err
		}
		return visit(b)
	}
	if len(in.flagged) > 0 {
		b := &block{list: "--key"}
		for _, key := range in.flagged {
			b.lines = append(b.lines, []byte(key))
		}
		if err := handle(b); err != nil {
			return err
		}
	}
	bar := newBar(ctx, label, in.size())
	if label == "" || slices.ContainsFunc(in.lists, func(l list) bool { return isTerminal(l.file) }) {
		bar.close()
	}
	defer bar.close()

	// One core reads and splits while another hashes.
	const blocks = 3
	s := &scanner{ctx: ctx, format: in.format, full: make(chan *block, blocks), free: make(chan *block, blocks)}
	for range blocks {
		s.free <- newBlock(in.format)
	}
	var errScan error
	go func() {
		defer close(s.full)
		for i := 0; i < len(in.lists) && errScan == nil; i++ {
			errScan = s.scan(in.lists[i].name, in.lists[i].file)
		}
	}()
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case b, more := <-s.full:
			if !more {
				return errScan
			} else if ctx.Err() != nil {
				return ctx.Err()
			}
			if err := handle(b); err != nil {
				return err
			}
			bar.set(b.read)
			s.free <- b
		}
	}
}

// count returns the number of keys, and leaves in ready to be read again. A
// pipe is kept in a temporary file, so that memory does not grow with the list.
func (in input) count(ctx context.Context) (keys uint64, err error) {
	starts := make([]int64, len(in.lists))
	for i, l := range in.lists {
		if sizeOf(l.file) < 0 {
			in.lists[i].file, err = spool(ctx, l)
		}
		if err == nil {
			starts[i], err = in.lists[i].file.Seek(0, io.SeekCurrent)
		}
		if err != nil {
			return 0, err
		}
	}
	err = in.each(ctx, "counting", func(b *block) error {
		keys += uint64(len(b.keys))
		return nil
	})
	for i, l := range in.lists {
		_, errSeek := l.file.Seek(starts[i], io.SeekStart)
		err = cmp.Or(err, errSeek)
	}
	return keys, err
}

func spool(ctx context.Context, l list) (*os.File, error) {
	file, err := os.CreateTemp("", "bloomsync-")
	if err != nil {
		return nil, err
	}
	_ = os.Remove(file.Name()) // it lasts while it is open; Windows leaves it to its own cleanup
	copied := make(chan error, 1)
	go func() {
		_, err := io.Copy(file, l.file)
		copied <- err
	}()
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case err = <-copied:
	}
	if err != nil {
		return nil, fmt.Errorf("keeping %s to count its keys, which --capacity avoids: %w", l.name, err)
	}
	_, err = file.Seek(0, io.SeekStart)
	return file, err
}
