package sidecar

import (
	"bytes"
	"fmt"
)

// redcon writes all replies, but requests are read here. Its reader takes any length on trust, panics on
// the largest, starts a request over after each read, and copies an inline command once for each word.

const (
	maxRequest    = 64 << 20
	maxArgs       = 2 << 20
	maxInline     = 64 << 10
	maxInlineArgs = 1001

	maxUnauthenticatedRequestBytes = 16 << 10
)

func protocolError(format string, args ...any) error {
	return refusal("ERR Protocol error: " + fmt.Sprintf(format, args...))
}

// parser reads one request at a time, and goes on where it left off when more of it has arrived.
type parser struct {
	count    int // of arguments; 0 between requests
	scanned  int // of those
	offset   int
	args     [][]byte
	growArgs func(count int) ([][]byte, error)
}

// next parses the request at the start of data, and returns its size, or 0 if it is not whole yet.
// args lasts until the next call, and is empty for an empty request. An error of growArgs comes with the size.
func (p *parser) next(data []byte, limit int) (args [][]byte, size int, err error) {
	if len(data) == 0 {
		return nil, 0, nil
	} else if data[0] != '*' {
		return p.parseInline(data, min(limit, maxInline))
	}
	if p.count == 0 {
		count, used := lengthAt(data)
		switch {
		case used < 0:
			return nil, 0, protocolError("invalid multibulk length")
		case count > maxArgs:
			return nil, 0, protocolError("a request may have %d arguments; send the items in batches", maxArgs)
		case count == 0:
			return nil, used, nil
		}
		p.count, p.scanned, p.offset = count, 0, used
		if count <= cap(p.args) {
			args = p.args[:count]
		}
	}
	for ; p.scanned < p.count; p.scanned++ {
		rest := data[p.offset:]
		if len(rest) == 0 {
			return nil, 0, nil
		} else if rest[0] != '$' {
			return nil, 0, protocolError("expected '$', got %q", rest[0])
		}
		length, used := lengthAt(rest)
		end := used + length
		switch {
		case used > 0 && p.offset+end+2 > limit:
			return nil, 0, protocolError("a request may have %d bytes; send the items in batches", limit)
		case used == 0 || used > 0 && len(rest) < end+2:
			return nil, 0, nil
		case used < 0 || rest[end] != '\r' || rest[end+1] != '\n':
			return nil, 0, protocolError("invalid bulk length")
		}
		if args != nil {
			args[p.scanned] = rest[used:end:end]
		}
		p.offset += end + 2
	}
	p.count = 0
	if args != nil {
		return args, p.offset, nil
	}
	// The request was only scanned, so that an incomplete one takes no memory for its arguments.
	if err := p.ensureArgs(p.scanned); err != nil {
		return nil, p.offset, err
	}
	return p.next(data, limit)
}

func (p *parser) ensureArgs(count int) (err error) {
	if count > cap(p.args) {
		p.args = nil
		p.args, err = p.growArgs(max(count, 8))
	}
	return err
}

// lengthAt reads the number on the line that starts data, after its mark. used is 0 if
// the line is not whole, and negative if it has no such number. One past every limit stays there.
func lengthAt(data []byte) (length, used int) {
	if len(data) > 4 && data[3] == '\r' && data[4] == '\n' && data[1]-'0' <= 9 && data[2]-'0' <= 9 { // as for most keys
		return 10*int(data[1]-'0') + int(data[2]-'0'), 5
	}
	const maxDigits = 19
	i := 1
	for ; i < len(data) && data[i]-'0' <= 9 && i <= maxDigits; i++ {
		length = min(10*length+int(data[i]-'0'), maxRequest)
	}
	switch {
	case i == len(data) || i+1 == len(data) && data[i] == '\r':
		return 0, 0
	case i == 1 || data[i] != '\r' || data[i+1] != '\n':
		return 0, -1
	}
	return length, i + 2
}

// parseInline reads a command as it is typed into telnet.
func (p *parser) parseInline(data []byte, limit int) (args [][]byte, size int, err error) {
	size = bytes.IndexByte(data[:min(len(data), limit)], '\n') + 1
	maxWordCount := bytes.Count(data[:size], []byte{' '}) + 1
	switch {
	case size == 0 && len(data) >= limit:
		return nil, 0, protocolError("too big inline request")
	case size == 0:
		return nil, 0, nil
	case data[0] == '$' || maxWordCount > maxInlineArgs:
		return nil, 0, protocolError("send this request as an array")
	}
	if err := p.ensureArgs(maxWordCount); err != nil {
		return nil, size, err
	}
	args = p.args[:0]
	for line := bytes.TrimSuffix(data[:size-1], []byte{'\r'}); len(line) > 0; {
		if line[0] == ' ' {
			line = line[1:]
			continue
		}
		word, rest, ok := cutWord(line)
		if !ok {
			return nil, 0, protocolError("unbalanced quotes in request")
		}
		args, line = append(args, word), rest
	}
	return args, size, nil
}

// cutWord removes the quotes and escapes of the word at the start of line.
func cutWord(line []byte) (word, rest []byte, ok bool) {
	quote := line[0]
	if quote != '"' && quote != '\'' {
		word, rest, _ = bytes.Cut(line, []byte{' '})
		return word, rest, !bytes.ContainsAny(word, `"'`)
	}
	for i := 1; i < len(line); i++ {
		character := line[i]
		if character == quote {
			return word, line[i+1:], i+1 == len(line) || line[i+1] == ' '
		}
		if character == '\\' && i+1 < len(line) {
			i++
			character = line[i]
			if index := bytes.IndexByte([]byte("nrt"), character); index >= 0 {
				character = "\n\r\t"[index]
			}
		}
		word = append(word, character)
	}
	return nil, nil, false
}
