package bloomsync_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"strings"
	"sync"
	"testing"
	"testing/iotest"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
)

func checkGoldenFile[K bloomsync.Key](t *testing.T, name string, capacity uint64, rate float64, keys []K, opts ...bloomsync.FilterOption) {
	build := func() []byte {
		f := expect.Must(bloomsync.New[K](capacity, rate, opts...))
		for _, key := range keys {
			f.Add(key)
		}
		return expect.Must(f.MarshalBinary())
	}
	file := expect.Golden(t, name, build)
	f := expect.Must(bloomsync.Read[K](bytes.NewReader(file)))
	filtertest.AssertContainsAll(t, f, keys)
	if !bytes.Equal(expect.Must(f.MarshalBinary()), file) {
		t.Errorf("%s changes when it is read and written", name)
	}
	if !bytes.Equal(build(), file) {
		t.Errorf("%s differs from a filter built now, so the two would not merge", name)
	}
}

func TestGoldenFiles(t *testing.T) {
	keys, ints := expect.Named("key", 300), make([]int64, 300)
	for i := range keys {
		keys[i] += string(bytes.Repeat([]byte{'.'}, i%70))
		ints[i] = int64(i-100) * 0x1_0000_0001
	}
	checkGoldenFile(t, "v1-grown.bloom", 100, 0.01, keys)
	checkGoldenFile(t, "v1-wide.bloom", 300, 1e-9, keys)
	checkGoldenFile(t, "v1-integers.bloom", 300, 1e-4, ints)
	checkGoldenFile(t, "v1-four-bits.bloom", 300, 0.1, keys)
	checkGoldenFile(t, "v1-two-bits.bloom", 300, 0.25, keys)
	checkGoldenFile(t, "v1-one-bit.bloom", 300, 0.6, keys)
	checkGoldenFile(t, "v2-xxh3-64.bloom", 100, 0.01, keys, bloomsync.XXH3())
	checkGoldenFile(t, "v2-xxh3-128.bloom", 300, 1e-9, keys, bloomsync.XXH3())
}

func TestFilesFollowOneAnotherInAStream(t *testing.T) {
	first, second := expect.Named("first", 500_000), expect.Named("second", 10)
	var stream bytes.Buffer
	n := expect.Must(filtertest.NewFilter(first, 1e7, 0.01).WriteTo(&stream))
	if n != int64(stream.Len()) {
		t.Errorf("WriteTo reports %d bytes of %d", n, stream.Len())
	}
	expect.Must(filtertest.NewFilter(second, 10, 0.01).WriteTo(&stream))
	r := iotest.HalfReader(&stream)
	filtertest.AssertContainsAll(t, expect.Must(bloomsync.Read[string](r)), first)
	filtertest.AssertContainsAll(t, expect.Must(bloomsync.Read[string](r)), second)
}

func TestOnlyTheCleanEndOfAStreamIsEOF(t *testing.T) {
	file := expect.Must(filtertest.NewFilter(expect.Named("key", 100), 10, 0.01).MarshalBinary())
	for name, wrap := range map[string]func(io.Reader) io.Reader{
		"plain": func(r io.Reader) io.Reader { return r }, "EOF with the data": iotest.DataErrReader, "bytewise": iotest.OneByteReader,
	} {
		for n := range file {
			r := wrap(io.MultiReader(bytes.NewReader(file), bytes.NewReader(file[:n])))
			expect.Must(bloomsync.Read[string](r))
			_, err := bloomsync.Read[string](r)
			if !errors.Is(err, bloomsync.ErrCorrupt) || errors.Is(err, io.EOF) != (n == 0) || errors.Is(err, io.ErrUnexpectedEOF) != (n > 0) {
				t.Fatalf("%s, %d bytes of the second file: %v", name, n, err)
			}
		}
	}
	// A decompressor or an HTTP body can be cut short between two filters.
	for _, cut := range []error{io.ErrUnexpectedEOF, fmt.Errorf("connection lost: %w", io.EOF)} {
		if _, err := bloomsync.Read[string](iotest.ErrReader(cut)); !errors.Is(err, bloomsync.ErrCorrupt) || errors.Is(err, io.EOF) {
			t.Errorf("after %v: %v", cut, err)
		}
	}
}

// A decoder passes the error on, and its caller would take io.EOF for the end of its own stream.
func TestUnmarshalOfNothingIsNotEOF(t *testing.T) {
	err := new(bloomsync.Filter[string]).UnmarshalBinary(nil)
	if !errors.Is(err, bloomsync.ErrCorrupt) || errors.Is(err, io.EOF) || !strings.Contains(err.Error(), "empty") {
		t.Errorf("got %v", err)
	}
}

func TestEveryDamagedFileIsRefused(t *testing.T) {
	keys := expect.Named("key", 100)
	file := expect.Must(filtertest.NewFilter(keys, 100, 0.01).MarshalBinary())
	f := filtertest.NewFilter(keys, 200, 0.01)
	for i := range file {
		expect.Error(t, f.UnmarshalBinary(file[:i]), bloomsync.ErrCorrupt)
		want := bloomsync.ErrCorrupt
		if i >= 8 && i < 12 {
			want = bloomsync.ErrVersion
		}
		altered := bytes.Clone(file)
		altered[i] ^= 1 << (i % 8)
		expect.Error(t, f.UnmarshalBinary(altered), want)
	}
	expect.Error(t, f.UnmarshalBinary(append(file, 0)), bloomsync.ErrCorrupt)
	filtertest.AssertContainsAll(t, f, keys)

	var zero bloomsync.Filter[string]
	expect.OK(t, zero.UnmarshalBinary(file))
	filtertest.AssertContainsAll(t, &zero, keys)
}

// resealed recomputes the header checksum of a file, if it has one.
func resealed(file []byte) []byte {
	file = bytes.Clone(file)
	if len(file) >= 16 {
		if end := 64 + 32*int(binary.LittleEndian.Uint16(file[14:])); len(file) >= end+4 {
			binary.LittleEndian.PutUint32(file[end:], crc32.Checksum(file[:end], crc32.MakeTable(crc32.Castagnoli)))
		}
	}
	return file
}

func TestAHugeSizeInATinyFileAllocatesLittle(t *testing.T) {
	file := expect.Must(filtertest.NewFilter(nil, 100, 0.01).MarshalBinary())
	for _, shards := range []uint32{30, 4000, 4_000_000, 1<<32 - 1} {
		binary.LittleEndian.PutUint32(file[64:], shards)
		binary.LittleEndian.PutUint16(file[68:], 4094)
		if n := allocatedBy(func() {
			expect.Error(t, expect.ErrorOf(bloomsync.Read[string](bytes.NewReader(resealed(file)))), bloomsync.ErrCorrupt)
		}); n > 9<<20 {
			t.Errorf("%d shards: allocated %d bytes", shards, n)
		}
	}
}

type failingWriter struct{ err error }

func (w failingWriter) Write([]byte) (int, error) { return 0, w.err }

func TestErrorsOfTheStreamArePassedOn(t *testing.T) {
	failure := errors.New("disk failure")
	f := filtertest.NewFilter(nil, 100, 0.01)
	expect.Error(t, expect.ErrorOf(f.WriteTo(failingWriter{failure})), failure)
	r := io.MultiReader(bytes.NewReader(expect.Must(f.MarshalBinary())[:120]), iotest.ErrReader(failure))
	expect.Error(t, expect.ErrorOf(bloomsync.Read[string](r)), failure)
}

func TestWriteToWhileOthersAdd(t *testing.T) {
	before, during := expect.Named("before", 10_000), expect.Named("during", 300_000)
	f := filtertest.NewFilter(before, 20_000, 0.01)
	var wg sync.WaitGroup
	wg.Go(func() { f.AddBatch(during) })
	for range 20 {
		filtertest.AssertContainsAll(t, expect.Must(bloomsync.Read[string](bytes.NewReader(expect.Must(f.MarshalBinary())))), before)
	}
	wg.Wait()
}

func TestRead_UnknownHashIsErrVersion(t *testing.T) {
	const hashOffset, checksumOffset = 12, 96
	file := expect.Must(filtertest.NewFilter(nil, 100, 0.01).MarshalBinary())
	file[hashOffset] = 200
	expect.Error(t, expect.ErrorOf(bloomsync.Read[string](bytes.NewReader(file))), bloomsync.ErrCorrupt)
	binary.LittleEndian.PutUint32(file[checksumOffset:], crc32.Checksum(file[:checksumOffset], crc32.MakeTable(crc32.Castagnoli)))
	expect.Error(t, expect.ErrorOf(bloomsync.Read[string](bytes.NewReader(file))), bloomsync.ErrVersion)
}
