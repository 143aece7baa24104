package main

import (
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"
)

// format is the flags that say how the lines of a list become keys.
type format struct {
	null        bool
	trim, exact bool
	column      string
	header      bool
	field       fieldFlag
	separator   separatorFlag
	comment     string
	foldCase    bool
	uuid, hex   bool
	integers    bool

	// These depend on the command.
	prints      bool // it prints lines, so each can have only one key
	keepsBlanks bool // with neither --trim nor --exact
}

func (f *format) addFlags(cmd *cobra.Command, creates bool) {
	flags := cmd.Flags()
	flags.BoolVarP(&f.null, "null", "z", false, "keys end in NUL, not in a newline, as from find -print0")
	flags.BoolVar(&f.trim, "trim", false, "drop the blanks around each key")
	flags.BoolVar(&f.exact, "exact", false, "take each key's bytes as they are, blanks and control characters too")
	flags.StringVar(&f.column, "column", "", "read CSV, and take the column with this `NAME` in the header, or this number")
	flags.BoolVar(&f.header, "header", false, "with a --column number, the first row is a header")
	flags.Var(&f.field, "field", "take this field of each line; 2- takes all from the second on")
	flags.Var(&f.separator, "separator", "between columns or fields, or tab (default: a comma for --column, blanks for --field)")
	flags.StringVar(&f.comment, "comment", "", "ignore the rest of a line from this `MARK` on, such as '#'")
	flags.BoolVar(&f.uuid, "uuid", false, "read keys as UUIDs, for programs whose keys are uuid.UUID")
	flags.BoolVar(&f.hex, "hex", false, "read keys as hex digits, for programs whose keys are the bytes of digests")
	readings := []string{"uuid", "hex"}
	if creates {
		flags.BoolVar(&f.integers, "integers", false, "read keys as decimal integers, for programs with integer keys")
		readings = append(readings, "integers")
	}
	flags.BoolVarP(&f.foldCase, "fold-case", "i", false, "treat upper and lower case alike; the filter remembers this")
	cmd.MarkFlagsMutuallyExclusive(append(readings, "fold-case")...)
	cmd.MarkFlagsMutuallyExclusive("trim", "exact")
	cmd.MarkFlagsMutuallyExclusive("column", "field")
	cmd.MarkFlagsMutuallyExclusive("column", "null")
}

func (f *format) check() error {
	switch {
	case f.separator != 0 && f.column == "" && f.field.number == 0:
		return errors.New("--separator needs --column or --field")
	case f.header && f.column == "":
		return errors.New("--header needs --column")
	case f.column != "" && (f.separator == '"' || utf8.RuneCountInString(f.comment) > 1):
		return errors.New("in CSV the separator cannot be a quote, and a comment's mark is one character")
	case f.field.andLater && f.prints:
		return fmt.Errorf("this command matches each line on one key, so give --field %d", f.field.number)
	}
	return nil
}

// holds is what a filter remembers of its keys.
type holds struct{ integers, folded bool }

func (h holds) String() string {
	switch {
	case h.integers:
		return "integers"
	case h.folded:
		return "text in lower case"
	}
	return "text"
}

// adopt makes f read keys as a filter that exists has them.
func (f *format) adopt(h holds) error {
	switch {
	case f.foldCase && !h.folded:
		return fmt.Errorf("it holds %v; --fold-case needs a filter that was built with it", h)
	case (f.uuid || f.hex) && (h.integers || h.folded):
		return fmt.Errorf("it holds %v, not the bytes that --uuid and --hex give", h)
	}
	f.integers, f.foldCase = h.integers, h.folded
	return nil
}

// tableType returns "csv" or "tsv" for a file that is named so, even if it is compressed.
func tableType(path string) string {
	name := strings.ToLower(path)
	if ext := filepath.Ext(name); ext == ".gz" || ext == ".zst" || ext == ".bz2" {
		name = strings.TrimSuffix(name, ext)
	}
	if ext := filepath.Ext(name); ext == ".csv" || ext == ".tsv" {
		return ext[1:]
	}
	return ""
}

func (f *format) checkName(path string) error {
	if kind := tableType(path); kind != "" && f.column == "" && f.separator == 0 && (f.field.number != 0 || !f.exact) {
		return fmt.Errorf("%s is named as %s; say which column has the keys with --column NAME or --column NUMBER, or give --exact to take whole rows", path, strings.ToUpper(kind))
	}
	return nil
}

func (f *format) lineEnd() byte {
	if f.null {
		return 0
	}
	return '\n'
}

type fieldFlag struct {
	number   int
	andLater bool
}

func (f *fieldFlag) Set(text string) (err error) {
	text, f.andLater = strings.CutSuffix(text, "-")
	if f.number, err = strconv.Atoi(text); err != nil || f.number < 1 {
		return errors.New("want a number from 1 on, such as 2, or 2- for the second and all later fields")
	}
	return nil
}

func (f *fieldFlag) String() string { return strconv.Itoa(f.number) }
func (*fieldFlag) Type() string     { return "N" }

type separatorFlag rune

func (s *separatorFlag) Set(text string) error {
	if text == "tab" || text == `\t` {
		text = "\t"
	}
	r, size := utf8.DecodeRuneInString(text)
	if size != len(text) || r == utf8.RuneError || r == 0 || r == '\n' || r == '\r' {
		return errors.New("want one character, such as ';', or tab")
	}
	*s = separatorFlag(r)
	return nil
}

func (s *separatorFlag) String() string {
	if *s == 0 {
		return ""
	}
	return string(*s)
}

func (*separatorFlag) Type() string { return "CHAR" }
