package main

import "os"

// printer writes selected lines to standard output, a block at a time.
type printer struct {
	end        byte
	silent     bool
	withHeader bool
	mostBytes  int // in one write of several lines; 0 for a whole block

	buffer []byte
	count  uint64
}

// wholeWrite is PIPE_BUF on Linux. A pipe takes all of such a write or none, so a
// command that ends while its reader is behind has printed whole lines, and knows which.
const wholeWrite = 4096

func (p *printer) print(b *block, answers []bool, selected bool) (err error) {
	for done := 0; ; {
		if done, err = p.printSome(b, done, answers, selected); err != nil || done == len(b.lines) {
			return err
		}
	}
}

// printSome makes one write. It deals with b's lines from the given one on, and returns the first that is left.
func (p *printer) printSome(b *block, from int, answers []bool, selected bool) (to int, err error) {
	if p.buffer = p.buffer[:0]; p.withHeader && b.header != nil && from == 0 {
		p.buffer = append(append(p.buffer, b.header...), p.end)
	}
	headerBytes := len(p.buffer)
	for to = from; to < len(b.lines); to++ {
		if answers[to] != selected {
			continue
		}
		if p.mostBytes > 0 && len(p.buffer)+len(b.lines[to]) >= p.mostBytes && to > from {
			break
		}
		if p.count++; !p.silent {
			p.buffer = append(append(p.buffer, b.lines[to]...), p.end)
		}
	}
	if len(p.buffer) == 0 {
		return to, nil
	}
	written, err := os.Stdout.Write(p.buffer)
	if err == nil {
		return to, nil
	}
	for written -= headerBytes; from < to; from++ {
		if answers[from] == selected {
			if written -= len(b.lines[from]) + 1; written < 0 {
				break
			}
		}
	}
	return from, err
}
