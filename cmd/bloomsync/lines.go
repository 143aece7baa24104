package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
)

const (
	maxLine = 16 << 20
	// blockBytes keeps a block in the L2 cache.
	blockBytes = 256 << 10
)

// block is some whole lines of one list.
type block struct {
	lines  [][]byte // as they are printed
	keys   [][]byte // one for each of lines
	header []byte   // of a table, in its first block

	end       byte // of a line
	format    *format
	list      string
	first     int    // the number of its first line
	text      []byte // the lines as read
	endingCRs int    // those in text that end a line
	buffer    []byte
	converted []byte // the keys that are no part of their lines
	read      int64  // the bytes of input used so far
}

func newBlock(f *format) *block { return &block{end: f.lineEnd(), format: f} }

// where names the place of a part of text, for a message.
func (b *block) where(part []byte) string {
	if b.buffer == nil {
		return b.list
	}
	return fmt.Sprintf("%s, line %d", b.list, b.first+bytes.Count(b.buffer[:cap(b.buffer)-cap(part)], []byte{b.end}))
}

func (b *block) split() (lines int) {
	b.lines, b.endingCRs = b.lines[:0], 0
	for text := b.text; len(text) > 0; lines++ {
		line := text
		if end := bytes.IndexByte(text, b.end); end >= 0 {
			line, text = text[:end], text[end+1:]
		} else {
			text = nil
		}
		if n := len(line); n > 0 && line[n-1] == '\r' && b.end == '\n' {
			line = line[:n-1]
			b.endingCRs++
		}
		if len(line) > 0 {
			b.lines = append(b.lines, line)
		}
	}
	return lines
}

type scanner struct {
	ctx        context.Context
	format     *format
	full, free chan *block
	read       int64
}

func (s *scanner) Write(p []byte) (int, error) {
	s.read += int64(len(p))
	return len(p), nil
}

func (s *scanner) scan(name string, source io.Reader) error {
	r, err := decompressed(io.TeeReader(source, s))
	if err != nil {
		return readError(name, 0, err)
	}
	r = decoded(r)
	var partial []byte
	for line, ended := 1, false; !ended; {
		var b *block
		select {
		case b = <-s.free:
		case <-s.ctx.Done():
			return s.ctx.Err()
		}
		switch partial, ended, err = b.fill(r, partial); {
		case line == 1 && b.end == 0 && bytes.IndexByte(b.buffer, 0) < 0 && bytes.IndexByte(b.buffer, '\n') >= 0:
			return fmt.Errorf("%s: it has lines and no NUL byte; leave out -z", name)
		case errors.Is(err, bufio.ErrTooLong) && s.format.column != "":
			return fmt.Errorf("%s, line %d: a quote is not closed within 16 MiB; if quotes mean nothing here, use --field and --separator in place of --column", name, line)
		case line == 1 && b.end == '\n' && bytes.IndexByte(b.buffer, 0) < 0 && endsLinesWithCR(b.buffer):
			return fmt.Errorf(`%s: its lines seem to end in CR alone; convert them with tr '\r' '\n'`, name)
		case errors.Is(err, bufio.ErrTooLong):
			return fmt.Errorf("%s, line %d: it is longer than the limit of 16 MiB", name, line)
		case err != nil:
			return readError(name, line-1, err)
		}
		b.list, b.first, b.read = name, line, s.read
		line += b.split()
		s.full <- b
	}
	return nil
}

// endsLinesWithCR spots a list that would be read as one key, leaving all of its own absent.
func endsLinesWithCR(start []byte) bool {
	return bytes.IndexByte(start, '\n') < 0 && bytes.IndexByte(bytes.TrimRight(start, "\r"), '\r') >= 0
}

// fill reads until b has a whole line or the list ends. partial is the start of
// a line from the block before; it returns the same for the next.
func (b *block) fill(r io.Reader, partial []byte) (rest []byte, ended bool, err error) {
	b.buffer = append(slices.Grow(b.buffer[:0], len(partial)+blockBytes), partial...)
	for {
		start := len(b.buffer)
		b.buffer = slices.Grow(b.buffer, blockBytes)
		n, err := r.Read(b.buffer[start : start+blockBytes])
		b.buffer = b.buffer[:start+n]

		firstLine, _, _ := bytes.Cut(b.buffer[start:], []byte{b.end})
		if len(bytes.TrimSuffix(b.buffer[:start+len(firstLine)], []byte{'\r'})) > maxLine {
			return nil, false, bufio.ErrTooLong
		}
		if errors.Is(err, io.EOF) {
			b.text = b.buffer
			return nil, true, nil
		} else if err != nil {
			return nil, false, err
		}
		if end := b.lastEnd(start); end > 0 {
			b.text = b.buffer[:end]
			return append(partial[:0], b.buffer[len(b.text):]...), false, nil
		}
	}
}

// lastEnd returns the offset after the last line that ends in b.buffer[from:], or 0.
func (b *block) lastEnd(from int) (end int) {
	last := bytes.LastIndexByte(b.buffer[from:], b.end)
	if last < 0 {
		return 0
	} else if b.format.column == "" || bytes.IndexByte(b.buffer, '"') < 0 {
		return from + last + 1
	}
	// A row of a table does not end between quotes.
	offset, quotes, comment := 0, 0, []byte(b.format.comment)
	for line := range bytes.Lines(b.buffer[:from+last+1]) {
		if quotes%2 == 1 || len(comment) == 0 || !bytes.HasPrefix(bytes.TrimPrefix(line, byteOrderMark), comment) {
			quotes += bytes.Count(line, []byte{'"'})
		}
		if offset += len(line); quotes%2 == 0 {
			end = offset
		}
	}
	return end
}
