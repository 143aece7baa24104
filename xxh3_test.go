package bloomsync_test

import (
	"bytes"
	"strings"
	"testing"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
)

func TestXXH3_HashIsChosenByRateAndStored(t *testing.T) {
	keys := expect.Named("key", 3000)
	for _, c := range []struct {
		rate    float64
		opts    []bloomsync.FilterOption
		hash    string
		version byte
	}{
		{0.01, nil, "metro64", 1},
		{1e-8, nil, "metro128", 1},
		{1e-8, []bloomsync.FilterOption{bloomsync.XXH3()}, "xxh3-64", 2},
		{1e-9, []bloomsync.FilterOption{bloomsync.XXH3()}, "xxh3-128", 2},
	} {
		f := filtertest.NewFilter(keys, 1000, c.rate, c.opts...)
		file := expect.Must(f.MarshalBinary())
		read := expect.Must(bloomsync.Read[string](bytes.NewReader(file)))
		if hash := read.Stats().Hash; hash != c.hash || file[8] != c.version || len(file) != cap(file) {
			t.Errorf("hash=%s, version=%d, %d of %d bytes; expected %s and version %d", hash, file[8], len(file), cap(file), c.hash, c.version)
		}
		filtertest.AssertContainsAll(t, read, keys)
	}
}

func TestXXH3_IntegerKeysKeepTheirHashAndFormat(t *testing.T) {
	plain, withOption := expect.Must(bloomsync.New[int](100, 0.01)), expect.Must(bloomsync.New[int](100, 0.01, bloomsync.XXH3()))
	if withOption.Stats().Hash != "splitmix64" || !bytes.Equal(expect.Must(plain.MarshalBinary()), expect.Must(withOption.MarshalBinary())) {
		t.Errorf("the option has changed a filter of integers: %+v", withOption.Stats())
	}
}

func TestXXH3_MergingWithMetroHashIsMismatch(t *testing.T) {
	metro, xxh3 := filtertest.NewFilter(nil, 100, 0.01), filtertest.NewFilter(nil, 100, 0.01, bloomsync.XXH3())
	for _, err := range []error{metro.Union(xxh3), xxh3.Union(metro), metro.Intersect(xxh3)} {
		expect.Error(t, err, bloomsync.ErrMismatch)
		if !strings.Contains(err.Error(), "metro64") || !strings.Contains(err.Error(), "xxh3-64") {
			t.Errorf("the error does not name both hashes: %v", err)
		}
	}
}

func TestXXH3_CallsDoNotAllocate(t *testing.T) {
	for _, rate := range []float64{0.01, 1e-9} {
		f := expect.Must(bloomsync.New[[]byte](1000, rate, bloomsync.XXH3()))
		keys, found := make([][]byte, 300), make([]bool, 300)
		for i := range keys {
			keys[i] = make([]byte, i)
		}
		allocations := testing.AllocsPerRun(10, func() {
			var onStack [300]byte
			for _, length := range []int{0, 3, 20, 200, 300} {
				f.Add(onStack[:length])
				f.Test(onStack[:length])
			}
			f.AddBatch(keys)
			f.TestBatch(keys, found)
		})
		if allocations > 0 {
			t.Errorf("rate=%v: %v allocations, expected 0", rate, allocations)
		}
	}
}

func TestRead_UnknownFeatureIsErrVersion(t *testing.T) {
	const featuresOffset = 12
	file := expect.Must(filtertest.NewFilter(nil, 100, 0.01, bloomsync.XXH3()).MarshalBinary())
	file[featuresOffset+7] = 0x80
	expect.Error(t, expect.ErrorOf(bloomsync.Read[string](bytes.NewReader(file))), bloomsync.ErrVersion)
}
