package main

import (
	"bytes"
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// table is what the first row of a CSV file has told.
type table struct {
	columns int // 0 before that row
	index   int
	header  []string
}

func (x *extractor) takeColumn(b *block) error {
	if b.first == 1 {
		x.table = table{}
	}
	b.lines, b.keys = nil, nil
	for text, found := b.text, true; found; {
		var file []byte
		file, text, found = bytes.Cut(text, byteOrderMark)
		if err := x.readRows(b, file); err != nil {
			return err
		}
		if found && x.table.header != nil { // the next file has its own
			x.table.columns = 0
		}
	}
	return nil
}

// repeatsHeader is for files that were joined with no mark between them. In a single column the header's word can be a key.
func (t *table) repeatsHeader(row []string) bool {
	return len(t.header) > 1 && slices.Contains(t.header, row[0]) && slices.Equal(slices.Sorted(slices.Values(row)), slices.Sorted(slices.Values(t.header)))
}

func (x *extractor) readRows(b *block, text []byte) error {
	r := csv.NewReader(bytes.NewReader(text))
	r.FieldsPerRecord, r.ReuseRecord, r.Comma = -1, true, cmp.Or(rune(x.separator), ',')
	if x.separator == 0 && tableType(b.list) == "tsv" {
		r.Comma = '\t'
	}
	if r.TrimLeadingSpace = x.trim && r.Comma != '\t' && r.Comma != ' '; x.comment != "" {
		r.Comment, _ = utf8.DecodeRuneInString(x.comment)
	}
	for {
		line := text[r.InputOffset():]
		row, err := r.Read()
		if errors.Is(err, io.EOF) {
			return nil
		}
		line = x.rowIn(line[:len(line)-len(text[r.InputOffset():])])
		if parsing, ok := errors.AsType[*csv.ParseError](err); ok {
			return fmt.Errorf("%s: %w; check --separator, or if its quotes mean nothing use --field and --separator in place of --column", b.where(line), parsing.Err)
		} else if err != nil {
			return err
		}
		if !slices.ContainsFunc(row, func(cell string) bool { return strings.TrimSpace(cell) != "" }) {
			continue
		}
		if x.table.columns == 0 || x.table.repeatsHeader(row) {
			old := x.table.header
			if err := x.learnTable(row); err != nil {
				return fmt.Errorf("%s: %w", b.where(line), err)
			} else if x.table.header != nil {
				if old == nil {
					b.header = line
				}
				continue
			}
		}
		if len(row) != x.table.columns {
			return fmt.Errorf("%s: it has %d columns, and the first row %d; check --separator", b.where(line), len(row), x.table.columns)
		}
		b.take(line, []byte(row[x.table.index]))
	}
}

// rowIn drops the empty lines and comments that the reader has passed on its way to a row, and the row's end.
func (x *extractor) rowIn(text []byte) []byte {
	for {
		first, rest, found := bytes.Cut(text, []byte{'\n'})
		if !found || len(bytes.TrimSuffix(first, []byte{'\r'})) > 0 && (x.comment == "" || !bytes.HasPrefix(first, []byte(x.comment))) {
			return bytes.TrimSuffix(bytes.TrimSuffix(text, []byte{'\n'}), []byte{'\r'})
		}
		text = rest
	}
}

func (x *extractor) learnTable(row []string) error {
	if at := strings.IndexAny(row[0], ",;|\t"); len(row) == 1 && at >= 0 && x.separator == 0 {
		return fmt.Errorf("the first row is one column, with %q in it; give --separator", row[0][at])
	}
	number, err := strconv.Atoi(x.column)
	if x.table.columns = len(row); err != nil || x.header {
		x.table.header = slices.Clone(row)
	}
	if err == nil {
		if x.table.index = number - 1; number < 1 || number > len(row) {
			return fmt.Errorf("there is no column %d in %.200q; they count from 1", number, row)
		}
		return nil
	}
	matches := func(name string) bool { return strings.EqualFold(strings.TrimSpace(name), strings.TrimSpace(x.column)) }
	if x.table.index = slices.IndexFunc(row, matches); x.table.index < 0 {
		return fmt.Errorf("there is no column %q in the header %.60q; give its number, or skip a title with --comment", x.column, row[:min(len(row), 20)])
	}
	if slices.ContainsFunc(row[x.table.index+1:], matches) {
		return fmt.Errorf("two columns are called %q; give a number and --header", x.column)
	}
	return nil
}
