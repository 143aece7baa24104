package main

import (
	"bytes"
	"compress/gzip"
	"crypto/sha1"
	"encoding/base64"
	"fmt"
	"strings"
	"testing"
	"uuid"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/text/encoding/unicode"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
)

// buildsLike checks that list, read with flags from a file called name and from a pipe, gives the filter of clean.
func (s *shell) buildsLike(clean, name, list string, flags ...string) {
	s.t.Helper()
	s.ok(clean, "build", "-f", "--exact", "clean")
	s.write(name, list)
	s.ok("", append([]string{"build", "-f", "from-file", name}, flags...)...)
	if s.read("from-file") != s.read("clean") {
		s.t.Errorf("%s gives another filter: %.80q %q", name, list, flags)
	}
	if tableType(name) != "tsv" {
		if s.ok(list, append([]string{"build", "-f", "from-pipe"}, flags...)...); s.read("from-pipe") != s.read("clean") {
			s.t.Errorf("%s gives another filter through a pipe", name)
		}
	}
}

func gzipped(text string) string {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	expect.Must(w.Write([]byte(text)))
	_ = w.Close() // a buffer takes all
	return packed.String()
}

func zstandard(text string) string {
	return string(expect.Must(zstd.NewWriter(nil)).EncodeAll([]byte(text), nil))
}

func TestListsAsPeopleSaveThem(t *testing.T) {
	expect.SkipIfShort(t, "it runs many processes or waits for timeouts")
	s := newShell(t)
	head, tail := "é first\nin between\n", lines("名前", 50_000)
	clean := head + tail
	windows := strings.ReplaceAll(clean, "\n", "\r\n")
	utf16 := func(text string, order unicode.Endianness) string {
		return expect.Must(unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(text))
	}
	for name, list := range map[string]string{
		"CRLF": windows, "no-final-newline": clean[:len(clean)-1], "empty-lines": "\n\r\n" + strings.ReplaceAll(clean, "\n", "\n\n"),
		"UTF-8-mark": "\ufeff" + clean, "UTF-16LE": utf16(windows, unicode.LittleEndian), "UTF-16BE": utf16(windows, unicode.BigEndian),
		"joined": "\ufeff" + head + "\ufeff" + tail, "joined-mid-line": "\ufeff" + head[:len(head)-1] + "\ufeff" + tail,
		"joined-UTF-16": utf16(head, unicode.LittleEndian) + utf16(tail, unicode.LittleEndian),
		"gzip":          gzipped(clean), "joined-gzip": gzipped(head) + gzipped(tail), "gzip-of-UTF-16": gzipped(utf16(windows, unicode.LittleEndian)),
		"zstd": zstandard(clean),
	} {
		s.buildsLike(clean, name, list)
		if name != "joined-mid-line" {
			s.prints(clean, list, "dedupe")
		}
	}
	s.buildsLike("one\ntwo\n", "bzip2", string(expect.Must(base64.StdEncoding.DecodeString("QlpoOTFBWSZTWacUK3cAAALBgAAQAgGEgCAAIYAMAjj1G4u5IpwoSFOKFbuA"))))
	s.buildsLike("BZh9 is a key\n", "not-bzip2", "BZh9 is a key\n")

	const odd = "\xffraw\xe9\n\xffa\rb\n10:00 \ufefffailed\n10:05 \ufefffailed\n"
	s.prints(odd, odd+odd, "dedupe")
	s.fails("not UTF-8", odd, "dedupe", "--fold-case")
	longest := strings.Repeat("x", maxLine)
	s.prints("a\n"+longest+"\n", "a\n"+longest+"\r\n"+longest, "dedupe")
	s.fails("line 3: it is longer than the limit of 16 MiB", "a\n\n"+longest+"x\n", "test", "clean")
}

func TestWhatIsNoListIsRefused(t *testing.T) {
	s, packed := newShell(t), gzipped(lines("key", 1000))
	for list, message := range map[string]string{
		"a\x00b\x00": "give -z", "a\x00\n\x00b\x00\n\x00": "UTF-16", "PK\x03\x04\x14\x00": "NUL byte", "%\x01\x02\n": "binary data",
		lines("key", 100_000) + "\x00": "line 100001", "a\rb\r": "CR alone", "a\rb\r\n": "CR alone", packed[:len(packed)/2]: "cut short", gzipped(packed): "NUL byte",
		"a\nb\rc\r": "line 2: its lines seem to end in CR alone", lines("key", 100_000) + "b\rc\r" + lines("key", 10): "line 100001",
		packed[:3]: "cut short", packed + "then plain text\n": "other data follows", zstandard("a\n") + "then plain text\n": "other data follows",
		"\x28\xb5\x2f\xfd\x00\xa8\x01\x00\x00": "--long",
	} {
		s.fails(message, list, "build", "f")
	}
	s.fails("leave out -z", "a\nb\n", "build", "-z", "f")
	s.wantFiles(0)

	const names = "a b \x00two\nlines\x00"
	s.ok(names, "build", "-z", "f", "-r", "1e-6")
	s.prints(names, names+"two\x00", "test", "-z", "f")
	s.prints(names, names+names, "dedupe", "-z")
	s.prints(names, "\ufeff"+names+"\ufeff"+names, "dedupe", "-z")
	s.prints("a\x00b\x00", "\xff\xfea\x00\x00\x00b\x00\x00\x00", "dedupe", "-z")
	s.prints("a\x00\x01\n", "a\x00\x01\na\x00\x01\n", "dedupe", "--exact")
}

func TestBlanksAroundKeys(t *testing.T) {
	s := newShell(t)
	s.ok("a\nb\n \t\n", "build", "f", "-r", "1e-6")
	for _, list := range []string{"a\nb \n", "a\n\tb\n", "a\nb\u00a0\n", "a\nb\u200b\n"} {
		for _, args := range [][]string{{"build", "other"}, {"add", "f"}, {"test", "f"}} {
			if r := s.fails("line 2", list, args...); !strings.Contains(r.stderr, "--trim") || !strings.Contains(r.stderr, "--exact") {
				t.Errorf("%+v", r)
			}
		}
		s.buildsLike("a\nb\n", "list", list, "--trim")
		s.prints(list, list, "test", "f", "--trim")
		s.prints("a\n", list, "test", "f", "--exact")
		s.prints("b\n"+list, "b\n"+list, "dedupe")
		s.prints("b\na\n", "b\n"+list, "dedupe", "--trim")
	}
	s.fails("--trim", "", "add", "f", "-k", "c ")
}

func TestTables(t *testing.T) {
	s := newShell(t)
	const clean = "a.example\nb,\"c\".example\n"
	const top = "rank,Domain\r\n1,a.example\r\n\r\n\"2\n2\",\"b,\"\"c\"\".example\"\r\n3,\r\n"
	s.buildsLike(clean, "top.csv", top, "--column", "domain")
	s.buildsLike(clean, "top.csv.gz", gzipped("\ufeff"+top), "--column", "2", "--header")
	s.buildsLike(clean+clean, "joined.csv", "\ufeff"+top+"\ufeff"+top, "--column", "domain")
	s.buildsLike("a\nb\n", "top.tsv", "1\ta\n2\tb\n", "--column", "2")
	s.buildsLike("a\nb\n", "semicolons.csv", "# a 5\" title\nn;key\n1; a\n2; \"b\"\n", "--column", "key", "--separator", ";", "--comment", "#", "--trim")
	s.buildsLike("a\npassword\nb\n", "one.csv", "\ufeffpassword\na\npassword\n\ufeffpassword\nb\n", "--column", "password")
	for _, mark := range []string{"", "\ufeff"} {
		s.buildsLike("a\nb\n", "reordered.csv", "n,key\n1,a\n"+mark+"key,n\nb,2\n", "--column", "key")
	}
	var long strings.Builder
	for _, key := range expect.Named("key", 50_000) {
		fmt.Fprintf(&long, "\"two\nlines\",%s\n", key)
	}
	s.buildsLike(lines("key", 50_000), "long.csv", long.String(), "--column", "2")

	s.ok("a.example", "build", "f", "-r", "1e-6")
	s.prints("1,a.example\n", "", "test", "f", "top.csv", "--column", "domain")
	s.prints("n,key\n1,a\n\"3\n\",b\n", "n,key\n1,a\n2,a\n\"3\n\",b\n", "dedupe", "--column", "key")

	for _, name := range []string{"top.csv", "top.csv.gz", "top.tsv"} {
		s.fails("--column", "", "build", "other", name)
		s.fails("--column", "", "build", "other", name, "--field", "1")
	}
	s.fails("starts with a quote", `1,"a"`, "build", "other", "--field", "2", "--separator", ",")
	for list, message := range map[string]string{
		"n;key\n1;a\n": "--separator", "n,name\n1,a\n": `no column "key"`, "key,Key\n1,2\n": "two columns", "n,key\n1,a\n2\n": "line 3: it has 1 columns",
		"n,key\n1,a\"b\n": "line 2", "n,key\n1, a\n": "--trim", "key,n\n\"a,1\n": "line 2",
	} {
		s.fails(message, list, "build", "other", "--column", "key")
	}
}

func TestFieldsAndComments(t *testing.T) {
	s := newShell(t)
	const hosts = "# ads\n\n0.0.0.0 a.example # comment\n0.0.0.0\tb.example   c.example#two\n  # indented\n"
	s.buildsLike("a.example\nb.example\nc.example\n", "hosts", hosts, "--field", "2-", "--comment", "#")
	s.buildsLike("a.example\nb.example\n", "hosts", hosts, "--field", "2", "--comment", "#")
	s.prints("0.0.0.0 a.example # comment\n", "0.0.0.0 a.example # comment\n0.0.0.0 z.example\n", "test", "clean", "--field", "2", "--comment", "#")
	s.buildsLike("AB\nCD\n", "hashes", "AB:3\r\nCD:12\r\n", "--field", "1", "--separator", ":")
	s.buildsLike("http://a/#top\n", "urls", "# list\nhttp://a/#top # kept\n", "--comment", "#")
	s.fails("line 2", "0.0.0.0 a\nb\n", "build", "f", "--field", "2")
	s.fails("one key", "", "test", "clean", "--field", "2-")
}

func TestAFilterRemembersFoldedCase(t *testing.T) {
	s := newShell(t)
	s.ok("Évil.Example\n", "build", "f", "--fold-case", "-n", "10", "-r", "1e-6")
	s.ok("", "add", "f", "-k", "ADDED")
	s.prints("éVIL.example\nAdded\n", "éVIL.example\nother\nAdded\n", "test", "f")
	s.prints("New\n", "added\nNew\nNEW\n", "dedupe", "f")
	if f := expect.Must(bloomsync.Read[string](strings.NewReader(s.read("f")))); !f.Test("évil.example") || !f.Stats().LowerCase {
		t.Error("the library finds other keys")
	}
	s.ok("A", "build", "plain", "-n", "10", "-r", "1e-6")
	s.fails("built with it", "a", "test", "plain", "--fold-case")
	s.fails("--fold-case", "", "merge", "plain", "f")
	s.fails("--change-keys", "a", "build", "f", "--replace")
}

func TestUUIDsAndDigestsAreTheirBytes(t *testing.T) {
	s, id, sum := newShell(t), uuid.MustParse("4ebd0208-8328-5d69-8c44-ec50939c0967"), sha1.Sum([]byte("password"))
	s.ok(id.String(), "build", "ids", "--uuid", "-r", "1e-6")
	s.ok(fmt.Sprintf("%X:17\r\n", sum), "build", "sums", "--hex", "--field", "1", "--separator", ":", "-r", "1e-6")
	if !expect.Must(bloomsync.Read[uuid.UUID](strings.NewReader(s.read("ids")))).Test(id) || !expect.Must(bloomsync.Read[[20]byte](strings.NewReader(s.read("sums")))).Test(sum) {
		t.Error("the library does not find the arrays")
	}
	spellings := fmt.Sprintf("{%s}\n%X\n", id, id[:])
	s.prints(spellings, spellings+uuid.Nil().String(), "test", "ids", "--uuid")
	s.prints("1\n", fmt.Sprintf(`\x%x`, sum), "test", "-c", "sums", "--hex")
	s.fails("line 2", id.String()+"\nid", "add", "ids", "--uuid")
	s.fails("hex digits", "abc", "add", "sums", "--hex")
}
