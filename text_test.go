package bloomsync_test

import (
	"bytes"
	"encoding/base64"
	"encoding/gob"
	"encoding/json"
	"encoding/xml"
	"errors"
	"io"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
)

type holder struct {
	Pointer *bloomsync.Filter[string]
	Value   bloomsync.Filter[int64]
	Unset   *bloomsync.Filter[string]
}

func gobMarshal(value any) ([]byte, error) {
	var buf bytes.Buffer
	err := gob.NewEncoder(&buf).Encode(value)
	return buf.Bytes(), err
}

func gobUnmarshal(data []byte, into any) error {
	return gob.NewDecoder(bytes.NewReader(data)).Decode(into)
}

func TestFiltersInAStructSurviveEveryEncoding(t *testing.T) {
	names, ids := expect.Named("key", 500), []int64{-1, 7, 1 << 40}
	in := holder{Pointer: filtertest.NewFilter(names, 100, 0.01), Value: *expect.Must(bloomsync.New[int64](10, 1e-9))}
	in.Value.AddBatch(ids)
	for name, codec := range map[string]struct {
		marshal   func(any) ([]byte, error)
		unmarshal func([]byte, any) error
	}{"JSON": {json.Marshal, json.Unmarshal}, "XML": {xml.Marshal, xml.Unmarshal}, "gob": {gobMarshal, gobUnmarshal}} {
		t.Run(name, func(t *testing.T) {
			// An encoder cannot call a pointer's methods on the field of a value.
			for _, value := range []any{&in, in} {
				var out holder
				expect.OK(t, codec.unmarshal(expect.Must(codec.marshal(value)), &out))
				if out.Pointer.Stats() != in.Pointer.Stats() || out.Value.Stats() != in.Value.Stats() || out.Unset != nil {
					t.Fatalf("%T comes back with %+v and %+v", value, out.Pointer.Stats(), out.Value.Stats())
				}
				out.Value.Add(8)
				filtertest.AssertContainsAll(t, out.Pointer, names)
				filtertest.AssertContainsAll(t, &out.Value, ids, []int64{8})
				filtertest.AssertContainsNone(t, &in.Value, []int64{8})
			}
		})
	}
}

func TestFiltersThatAreNotSet(t *testing.T) {
	out := holder{Pointer: filtertest.NewFilter(nil, 10, 0.01), Value: *expect.Must(bloomsync.New[int64](10, 0.01))}
	before := out.Value.Stats()
	expect.OK(t, json.Unmarshal([]byte(`{"Pointer": null, "Value": null}`), &out))
	if out.Pointer != nil || out.Value.Stats() != before {
		t.Error("null must clear a pointer and leave a value alone")
	}
	if json.Unmarshal([]byte(`{"Pointer": {}}`), &out) == nil {
		t.Error("an object is not a filter")
	}
	expect.Error(t, expect.ErrorOf(json.Marshal(holder{})), bloomsync.ErrInvalid)
	var optional struct {
		Pointer *bloomsync.Filter[string]
		Value   bloomsync.Filter[int64] `json:",omitzero"`
	}
	expect.Error(t, optional.Value.UnmarshalText([]byte("AAAA")), bloomsync.ErrMismatch) // and it stays zero
	if got := string(expect.Must(json.Marshal(optional))); got != `{"Pointer":null}` {
		t.Errorf("got %s", got)
	}
	var decoded holder
	expect.OK(t, gobUnmarshal(expect.Must(gobMarshal(holder{})), &decoded))
	if decoded.Pointer != nil || !decoded.Value.Test(1) {
		t.Error("gob must leave out nil and zero filters")
	}
}

func TestTextIsTheFileInBase64(t *testing.T) {
	keys := expect.Named("key", 100)
	f := filtertest.NewFilter(keys, 100, 0.01)
	file, text := expect.Must(f.MarshalBinary()), expect.Must(f.MarshalText())
	if string(text) != base64.StdEncoding.EncodeToString(file) {
		t.Fatalf("got %s", text)
	}
	for i := range text {
		altered := bytes.Clone(text)
		altered[i] = '!'
		for _, bad := range [][]byte{text[:i], altered} {
			if err := f.UnmarshalText(bad); !errors.Is(err, bloomsync.ErrCorrupt) || errors.Is(err, io.EOF) {
				t.Fatalf("%s gives %v", bad, err)
			}
		}
	}
	expect.Error(t, f.UnmarshalText(bytes.Repeat(text, 2)), bloomsync.ErrCorrupt)
	expect.Error(t, new(bloomsync.Filter[int]).UnmarshalText(text), bloomsync.ErrMismatch)
	filtertest.AssertContainsAll(t, f, keys)
	expect.OK(t, f.UnmarshalText(bytes.Join([][]byte{text[:76], text[76:], nil}, []byte("\n")))) // as base64(1) wraps it
	filtertest.AssertContainsAll(t, f, keys)
}

func TestMarshalWhileOthersGrowTheFilter(t *testing.T) {
	before, during := expect.Named("before", 100), expect.Named("during", 5000)
	f := filtertest.NewFilter(before, 100, 0.01)
	var wg sync.WaitGroup
	wg.Go(func() { f.AddBatch(during) })
	for range 5 {
		var out bloomsync.Filter[string]
		expect.OK(t, json.Unmarshal(expect.Must(json.Marshal(f)), &out))
		filtertest.AssertContainsAll(t, &out, before)
	}
	wg.Wait()
}

// A struct that was decoded is often returned by value.
func TestACopyIsTheSameFilter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		keys := expect.Named("key", 1000)
		f := filtertest.NewFilter(nil, 10, 0.01, bloomsync.Window(window))
		copied := *f
		copied.AddBatch(keys)
		filtertest.AssertContainsAll(t, f, keys)
		expect.OK(t, f.UnmarshalText(expect.Must(filtertest.NewFilter(nil, 10, 0.01).MarshalText())))
		filtertest.AssertContainsAll(t, &copied, keys)
		pass(gone)
		filtertest.AssertContainsNone(t, &copied, keys)
	})
}
