package main

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"regexp"
	"slices"
	"unicode"
	"unicode/utf8"
	"uuid"
)

// From a block's lines to its keys. A clean list passes through with no copy.

var byteOrderMark = []byte("\ufeff")

// extractor is a format and what it has learnt from the list that it is reading.
type extractor struct {
	*format
	table table
}

// extract fills b.keys, and leaves in b.lines the line of each.
func (x *extractor) extract(b *block) (err error) {
	b.header, b.keys = nil, nil // keys may be lines itself, from the block before
	switch {
	case b.buffer == nil: // the keys of flags
		b.keys = slices.Clone(b.lines)
	case x.column != "":
		if err = x.checkIsText(b); err == nil {
			err = x.takeColumn(b)
		}
	default:
		if err = x.checkIsText(b); err == nil {
			x.cutAtMarks(b)
			err = x.takeFields(b)
		}
	}
	if err == nil {
		err = x.settleBlanks(b)
	}
	if err == nil && (x.foldCase || x.uuid || x.hex) {
		err = x.convert(b)
	}
	return err
}

// sniffedBytes is how much of a list is searched for control characters. Later, only NUL and CR are.
const sniffedBytes = 1024

var loneCR = regexp.MustCompile(`\r[^\r\n]`)

func (x *extractor) checkIsText(b *block) error {
	if x.null || x.exact {
		return nil
	}
	if at := bytes.IndexByte(b.text, 0); at >= 0 {
		return fmt.Errorf("%s: it has a NUL byte, so it is not a list of lines. Unpack tar, zip and xz first; "+
			"convert UTF-16 that has no byte-order mark with iconv; for keys that end in NUL give -z", b.where(b.text[at:]))
	}
	isBinary := func(c byte) bool { return c < '\a' || c > '\r' && c < 0x1b } // logs have bells and escapes
	if b.first == 1 && !x.keepsBlanks {
		if at := slices.IndexFunc(b.text[:min(len(b.text), sniffedBytes)], isBinary); at >= 0 {
			return fmt.Errorf("%s: it has the control character %#02x, so it seems to be binary data; give --exact if that is part of a key", b.where(b.text[at:]), b.text[at])
		}
	}
	if !x.keepsBlanks && x.column == "" && bytes.Count(b.text, []byte{'\r'}) > b.endingCRs {
		if at := loneCR.FindIndex(b.text); at != nil {
			return fmt.Errorf(`%s: its lines seem to end in CR alone; convert them with tr '\r' '\n', or give --exact`, b.where(b.text[at[0]:]))
		}
	}
	return nil
}

// cutAtMarks ends a line at each byte-order mark: there a file has been joined to another.
func (x *extractor) cutAtMarks(b *block) {
	if !bytes.Contains(b.text, byteOrderMark) {
		return
	}
	var lines [][]byte
	for _, line := range b.lines {
		if x.exact || x.null || x.keepsBlanks { // syslog has a mark before each message
			lines = append(lines, bytes.TrimPrefix(line, byteOrderMark))
			continue
		}
		for found := true; found; {
			var part []byte
			part, line, found = bytes.Cut(line, byteOrderMark)
			lines = append(lines, part)
		}
	}
	b.lines = slices.DeleteFunc(lines, func(line []byte) bool { return len(line) == 0 })
}

func (x *extractor) takeFields(b *block) error {
	if x.field.number == 0 && x.comment == "" {
		b.keys = b.lines
		return nil
	}
	lines, separator := b.lines, []byte(x.separator.String())
	b.lines, b.keys = make([][]byte, 0, len(lines)), make([][]byte, 0, len(lines))
	for _, line := range lines {
		text := x.withoutComment(line)
		if len(bytes.TrimSpace(text)) == 0 {
			continue
		} else if x.field.number == 0 {
			b.take(line, text)
			continue
		}
		fields, number := bytes.FieldsSeq(text), 0
		if x.separator != 0 {
			fields = bytes.SplitSeq(text, separator)
		}
		for field := range fields {
			if number++; number >= x.field.number {
				if x.separator != 0 && !x.exact && len(field) > 0 && field[0] == '"' {
					return fmt.Errorf("%s: the field %.60q starts with a quote; give --column to read CSV, or --exact to keep the quotes", b.where(line), field)
				}
				if b.take(line, field); !x.field.andLater {
					break
				}
			}
		}
		if number < x.field.number {
			return fmt.Errorf("%s: %.60q has no field %d; see --separator and --comment", b.where(line), line, x.field.number)
		}
	}
	return nil
}

// withoutComment leaves a mark in the middle of a word, as in a URL, unless blanks separate the fields, as in a hosts file.
func (x *extractor) withoutComment(line []byte) []byte {
	for at := 0; x.comment != ""; at++ {
		next := bytes.Index(line[at:], []byte(x.comment))
		if next < 0 {
			break
		}
		at += next
		if before := bytes.TrimRightFunc(line[:at], unicode.IsSpace); at == 0 || len(before) < at || x.field.number != 0 && x.separator == 0 {
			return before
		}
	}
	return line
}

// take skips an empty key, as an empty line is.
func (b *block) take(line, key []byte) {
	if len(key) > 0 {
		b.lines, b.keys = append(b.lines, line), append(b.keys, key)
	}
}

// isBlank includes the marks with no width that come along when text is copied from a page.
func isBlank(r rune) bool {
	return unicode.IsSpace(r) || r == '\u200b' || r == '\u200e' || r == '\u200f' || r == '\u2060'
}

// mayBeBlank is true of a byte that can be the first or last of a blank.
func mayBeBlank(c byte) bool { return c-'!' > '~'-'!' }

func (x *extractor) settleBlanks(b *block) error {
	mustTrim := x.trim || x.integers || x.uuid || x.hex // there the blanks cannot be part of the key
	if !mustTrim && (x.exact || x.null || x.keepsBlanks) {
		return nil
	}
	if !slices.ContainsFunc(b.keys, func(key []byte) bool {
		return len(key) > 0 && (mayBeBlank(key[0]) || mayBeBlank(key[len(key)-1])) && len(bytes.TrimFunc(key, isBlank)) < len(key)
	}) {
		return nil
	}
	lines, keys := b.lines, b.keys
	b.lines, b.keys = nil, nil
	for i, key := range keys {
		trimmed := bytes.TrimFunc(key, isBlank)
		if len(trimmed) > 0 && len(trimmed) < len(key) && !mustTrim {
			return fmt.Errorf("%s: the key %.60q has blanks around it; give --trim to drop them, or --exact to keep them", b.where(lines[i]), key)
		}
		b.take(lines[i], trimmed)
	}
	return nil
}

func (x *extractor) convert(b *block) error {
	keys := b.keys
	b.keys, b.converted = make([][]byte, len(keys)), b.converted[:0]
	for i, key := range keys {
		start := len(b.converted)
		switch {
		case x.uuid:
			var id uuid.UUID
			if id.UnmarshalText(key) != nil {
				return fmt.Errorf("%s: %.60q is not a UUID", b.where(b.lines[i]), key)
			}
			b.converted = append(b.converted, id[:]...)
		case x.hex:
			digits := bytes.TrimPrefix(bytes.TrimPrefix(key, []byte("0x")), []byte(`\x`)) // the second is PostgreSQL's
			var err error
			if b.converted, err = hex.AppendDecode(b.converted, digits); err != nil || len(digits) == 0 {
				return fmt.Errorf("%s: %.80q is not an even number of hex digits; see --field", b.where(b.lines[i]), key)
			}
		default:
			lower, err := lowerCase(key)
			if err != nil {
				return fmt.Errorf("%s: %w", b.where(b.lines[i]), err)
			}
			b.converted = append(b.converted, lower...)
		}
		b.keys[i] = b.converted[start:]
	}
	return nil
}

// lowerCase refuses other encodings: all their letters past ASCII would become one.
func lowerCase(key []byte) ([]byte, error) {
	if !utf8.Valid(key) {
		return nil, fmt.Errorf("%.60q is not UTF-8, so it cannot be put in lower case; convert it with iconv", key)
	}
	return bytes.ToLower(key), nil
}
