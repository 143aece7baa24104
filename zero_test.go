package bloomsync_test

import (
	"io"
	"reflect"
	"testing"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
)

func panicOf(run func()) (err error) {
	defer func() { err, _ = recover().(error) }()
	run()
	return nil
}

func checkZeroFilter[K bloomsync.Key](t *testing.T, key K) {
	made := expect.Must(bloomsync.New[K](10, 0.01))
	made.Add(key)
	type filter = *bloomsync.Filter[K]
	invalid := func(t *testing.T, errs ...error) {
		t.Helper()
		for _, err := range errs {
			expect.Error(t, err, bloomsync.ErrInvalid)
		}
	}
	loads := func(t *testing.T, f filter, err error) {
		t.Helper()
		expect.OK(t, err)
		if f.Add(key); f.Stats() != made.Stats() {
			t.Errorf("got %+v", f.Stats())
		}
	}
	var none filter
	checks := map[string]func(*testing.T, filter){
		"Test": func(t *testing.T, f filter) {
			if !f.Test(key) {
				t.Error("a missing filter says no")
			}
		},
		"TestBatch": func(t *testing.T, f filter) {
			found := make([]bool, 3)
			if f.TestBatch([]K{key, key}, found); !found[0] || !found[1] || found[2] {
				t.Errorf("got %v", found)
			}
		},
		"Stats": func(t *testing.T, f filter) {
			if got := f.Stats(); got != (bloomsync.Stats{FalsePositiveRate: 1}) {
				t.Errorf("got %+v", got)
			}
		},
		"Reset": func(t *testing.T, f filter) {
			if f.Reset(); *f != (bloomsync.Filter[K]{}) {
				t.Error("the filter has changed")
			}
		},
		"Add":      func(t *testing.T, f filter) { invalid(t, panicOf(func() { f.Add(key) })) },
		"AddBatch": func(t *testing.T, f filter) { invalid(t, panicOf(func() { f.AddBatch([]K{key}) })) },
		"AddAll": func(t *testing.T, f filter) {
			invalid(t, panicOf(func() { f.AddAll(func(yield func(K) bool) { yield(key) }) }))
		},
		"AddIfNew": func(t *testing.T, f filter) { invalid(t, panicOf(func() { f.AddIfNew(key) })) },
		"AddIfNewBatch": func(t *testing.T, f filter) {
			invalid(t, panicOf(func() { f.AddIfNewBatch([]K{key}, []bool{false}) }))
		},
		"Union": func(t *testing.T, f filter) {
			invalid(t, f.Union(made), made.Union(f), none.Union(made), made.Union(none))
		},
		"Intersect": func(t *testing.T, f filter) {
			invalid(t, f.Intersect(made), made.Intersect(f), none.Intersect(made), made.Intersect(none))
		},
		"Clone": func(t *testing.T, f filter) { invalid(t, expect.ErrorOf(f.Clone()), expect.ErrorOf(none.Clone())) },
		"WriteTo": func(t *testing.T, f filter) {
			invalid(t, expect.ErrorOf(f.WriteTo(io.Discard)), expect.ErrorOf(none.WriteTo(io.Discard)))
		},
		"MarshalBinary": func(t *testing.T, f filter) { invalid(t, expect.ErrorOf(f.MarshalBinary())) },
		"MarshalText":   func(t *testing.T, f filter) { invalid(t, expect.ErrorOf(f.MarshalText())) },
		"UnmarshalBinary": func(t *testing.T, f filter) {
			data := expect.Must(made.MarshalBinary())
			invalid(t, none.UnmarshalBinary(data))
			loads(t, f, f.UnmarshalBinary(data))
		},
		"UnmarshalText": func(t *testing.T, f filter) {
			text := expect.Must(made.MarshalText())
			invalid(t, none.UnmarshalText(text))
			loads(t, f, f.UnmarshalText(text))
		},
	}
	for method := range reflect.TypeFor[filter]().Methods() {
		t.Run(method.Name, func(t *testing.T) {
			if checks[method.Name] == nil {
				t.Fatal("its behaviour on the zero Filter is not tested")
			}
			checks[method.Name](t, new(bloomsync.Filter[K]))
		})
	}
	filtertest.AssertContainsAll(t, made, []K{key})
}

func TestEveryMethodOfTheZeroFilter(t *testing.T) {
	checkZeroFilter(t, "key")
	checkZeroFilter(t, int32(7))
}
