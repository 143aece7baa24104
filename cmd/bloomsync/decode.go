package main

import (
	"bufio"
	"compress/bzip2"
	"errors"
	"fmt"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// startsWith reads no further than the first byte that differs, so that a slow pipe is not held up.
// A ? in pattern stands for any byte but a line's end.
func startsWith(r *bufio.Reader, pattern string) bool {
	for i := range len(pattern) {
		start, _ := r.Peek(i + 1)
		if len(start) <= i || start[i] != pattern[i] && (pattern[i] != '?' || start[i] == '\n') {
			return false
		}
	}
	return true
}

func decompressed(source io.Reader) (io.Reader, error) {
	switch r := bufio.NewReader(source); {
	case startsWith(r, "\x1f\x8b"):
		return gzip.NewReader(r)
	case startsWith(r, "\x28\xb5\x2f\xfd"), startsWith(r, "\x50\x2a\x4d\x18"): // pzstd starts with the second
		return zstd.NewReader(r)
	case startsWith(r, "BZh?1AY&SY"), startsWith(r, "BZh?\x17\x72\x45\x38\x50\x90"): // the second is an empty file
		return bzip2.NewReader(r), nil
	default:
		return r, nil
	}
}

// readError names the cause of an error that came after so many lines of a list.
func readError(list string, lines int, err error) error {
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF):
		return fmt.Errorf("%s: it is cut short, after line %d", list, lines)
	case errors.Is(err, gzip.ErrHeader), errors.Is(err, zstd.ErrMagicMismatch):
		return fmt.Errorf("%s: it is damaged, or other data follows the compressed part; give each file as an argument of its own (%w)", list, err)
	case errors.Is(err, zstd.ErrWindowSizeExceeded), errors.Is(err, zstd.ErrDecoderSizeExceeded):
		return fmt.Errorf("%s: it was packed with zstd --long, and needs over 512 MiB to unpack; pipe it through zstd -dc --long=31", list)
	}
	return place{label: list}.explain(err)
}

// decoded drops a byte-order mark and turns UTF-16 into UTF-8.
func decoded(r io.Reader) io.Reader {
	buffered := bufio.NewReader(r)
	// The decoder would hold back a first line of two bytes, and copies in small pieces.
	if start, _ := buffered.Peek(1); len(start) == 0 || start[0] < 0xef {
		return buffered
	}
	return transform.NewReader(buffered, unicode.BOMOverride(transform.Nop))
}
