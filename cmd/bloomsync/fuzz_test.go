package main

import (
	"bytes"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/bloomsync/bloomsync/internal/expect"
)

func FuzzLines(f *testing.F) {
	f.Add("a\r\n\nb\rc\n\r\nlast")
	f.Fuzz(func(t *testing.T, text string) {
		text = "first\n" + text // so that it has no byte-order mark
		var got, want []string
		for line := range strings.SplitSeq(text, "\n") {
			if line = strings.TrimSuffix(line, "\r"); line != "" {
				want = append(want, line)
			}
		}
		b, partial := newBlock(&format{}), []byte(nil)
		for r, ended := iotest.DataErrReader(iotest.OneByteReader(strings.NewReader(text))), false; !ended; {
			var err error
			partial, ended, err = b.fill(r, partial)
			expect.OK(t, err)
			if b.split(); len(b.lines) > 0 {
				got = append(got, strings.Split(string(bytes.Join(b.lines, []byte{'\n'})), "\n")...)
			}
		}
		if !slices.Equal(got, want) {
			t.Fatalf("got %q, want %q", got, want)
		}
	})
}

// FuzzFormats checks that a list's keys do not depend on how it arrives.
func FuzzFormats(f *testing.F) {
	formats := []format{
		{}, {trim: true, foldCase: true}, {exact: true}, {null: true}, {column: "b"}, {column: "2", separator: ';', trim: true, comment: "#"},
		{field: fieldFlag{2, true}, comment: "#"}, {field: fieldFlag{1, false}, separator: ':', hex: true}, {uuid: true, comment: "//"},
	}
	for i := range formats {
		f.Add(uint8(i), "a,b\r\n\"x\ny\",\" z\"\n\ufeffa,b\n1,2")
		f.Add(uint8(i), "# it's a 5\" disk\nAB:1;2 c # d\n0f:2;3 É\n")
	}
	f.Fuzz(func(t *testing.T, which uint8, text string) {
		form := formats[int(which)%len(formats)]
		read := func(r io.Reader) (keys []string, err error) {
			x, b, partial := extractor{format: &form}, newBlock(&form), []byte(nil)
			for line, ended := 1, false; !ended && err == nil; {
				if partial, ended, err = b.fill(r, partial); err == nil {
					b.first, line = line, line+b.split()
					err = x.extract(b)
				}
				for i := 0; err == nil && i < len(b.keys); i++ {
					if keys = append(keys, string(b.keys[i])+" of "+string(b.lines[i])); len(b.keys[i]) == 0 {
						t.Fatalf("%q has an empty key", b.lines[i])
					}
				}
			}
			return keys, err
		}
		whole, errWhole := read(iotest.DataErrReader(strings.NewReader(text)))
		trickled, errTrickled := read(iotest.OneByteReader(strings.NewReader(text)))
		if errWhole == nil && (errTrickled != nil || !slices.Equal(whole, trickled)) {
			t.Fatalf("at once %q, and byte by byte %q, %v", whole, trickled, errTrickled)
		}
	})
}

func FuzzNumbers(f *testing.F) {
	for _, text := range []string{"2e9", "2,000", "1%", "1.5GiB", "7d"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var (
			count countFlag
			rate  rateFlag
			size  sizeFlag
		)
		if ttl, err := parseTTL(text); err == nil && ttl <= 0 && text != "never" {
			t.Fatalf("%q gives a TTL of %v", text, ttl)
		}
		if count.Set(text) == nil && count == 0 || rate.Set(text) == nil && !(rate > 0 && rate < 1) || size.Set(text) == nil && size == 0 {
			t.Fatalf("%q gives %v, %v, %v", text, count, rate, size)
		}
	})
}
