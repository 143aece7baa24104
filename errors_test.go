package bloomsync_test

import (
	"bytes"
	"compress/gzip"
	"errors"
	"strings"
	"testing"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
)

func TestAnotherLibrarysFileIsNotADamagedOne(t *testing.T) {
	var zipped bytes.Buffer
	w := gzip.NewWriter(&zipped)
	expect.OK(t, errors.Join(expect.ErrorOf(filtertest.NewFilter(nil, 10, 0.01).WriteTo(w)), w.Close()))
	// bits-and-blooms/bloom writes m, k and the length of its bits, big-endian.
	bitsAndBlooms := []byte("\x00\x00\x00\x00\x00\x00\x00\x40\x00\x00\x00\x00\x00\x00\x00\x07\x00\x00\x00\x00\x00\x00\x00\x40\x01\x02\x03\x04\x05\x06\x07\x08")
	for _, file := range [][]byte{bitsAndBlooms, []byte(`{"m":64,"k":7,"b":"AAAA"}`), []byte("blobloom\x00\x00\x00\x00"), []byte("\x89PNG\r\n\x1a\n"), []byte("a\n"), zipped.Bytes()} {
		_, err := bloomsync.Read[string](bytes.NewReader(file))
		if !errors.Is(err, bloomsync.ErrMismatch) || errors.Is(err, bloomsync.ErrCorrupt) || !strings.Contains(err.Error(), "not a bloomsync file") {
			t.Errorf("%.12q: %v", file, err)
		}
	}
}
