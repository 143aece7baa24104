package bloomsync_test

import (
	"bytes"
	"encoding/base64"
	"errors"
	"io"
	"testing"
	"time"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/fault"
)

func FuzzRead(f *testing.F) {
	f.Add(expect.Must(filtertest.NewFilter(expect.Named("key", 30), 5, 0.1).MarshalBinary()))
	f.Add(expect.Must(filtertest.NewFilter(expect.Named("key", 3), 5, 1e-9, bloomsync.Window(time.Hour)).MarshalBinary()))
	f.Fuzz(func(t *testing.T, file []byte) {
		// Without a right checksum the fuzzer would never get past the header.
		filter, err := bloomsync.Read[string](bytes.NewReader(resealed(file)))
		if err != nil {
			if !errors.Is(err, bloomsync.ErrCorrupt) && !errors.Is(err, bloomsync.ErrVersion) && !errors.Is(err, bloomsync.ErrMismatch) {
				t.Fatalf("unclassified error: %v", err)
			}
			return
		}
		if stats := filter.Stats(); stats.Bytes > 8*uint64(len(file)) || !(stats.FalsePositiveRate <= 1) {
			t.Fatalf("a file of %d bytes gives %+v", len(file), stats)
		}
		if filter.Add("key"); !filter.Test("key") {
			t.Fatal("an added key is absent")
		}
	})
}

func FuzzUnmarshalText(f *testing.F) {
	f.Add(expect.Must(filtertest.NewFilter(expect.Named("key", 30), 5, 0.1).MarshalText()))
	f.Add(expect.Must(filtertest.NewFilter(expect.Named("key", 3), 5, 1e-9, bloomsync.Window(time.Hour)).MarshalText()))
	f.Add([]byte("iUJM\r\nT09N=="))
	f.Fuzz(func(t *testing.T, text []byte) {
		texts := [][]byte{text}
		if file, err := base64.StdEncoding.AppendDecode(nil, text); err == nil {
			texts = append(texts, base64.StdEncoding.AppendEncode(nil, resealed(file)))
		}
		for _, text := range texts {
			var filter, again bloomsync.Filter[string]
			if err := filter.UnmarshalText(text); err != nil {
				known := fault.IsAny(err, bloomsync.ErrCorrupt, bloomsync.ErrVersion, bloomsync.ErrMismatch)
				if !known || errors.Is(err, io.EOF) || filter != again {
					t.Fatalf("the error is of the wrong kind, or has changed the filter: %v", err)
				}
				continue
			}
			filter.Add("key")
			if expect.OK(t, again.UnmarshalText(expect.Must(filter.MarshalText()))); !again.Test("key") {
				t.Fatal("an added key is absent")
			}
		}
	})
}

func FuzzAddedKeysArePresent(f *testing.F) {
	f.Add([]byte("a,b,,a longer key that takes more than one block of the hash"), uint16(2), 0.01, uint64(0))
	f.Fuzz(func(t *testing.T, list []byte, capacity uint16, rate float64, seed uint64) {
		filter, err := bloomsync.New[[]byte](uint64(capacity), rate, bloomsync.Seed(seed))
		if err != nil {
			expect.Error(t, err, bloomsync.ErrInvalid)
			return
		}
		keys := bytes.Split(list, []byte(","))
		filter.AddBatch(keys)
		reread := expect.Must(bloomsync.Read[string](bytes.NewReader(expect.Must(filter.MarshalBinary()))))
		for _, key := range keys {
			if !reread.Test(string(key)) {
				t.Fatalf("%q is absent", key)
			}
		}
	})
}
