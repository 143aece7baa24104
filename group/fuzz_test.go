package group

import (
	"os"
	"testing"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/layer"
)

func FuzzDecode(f *testing.F) {
	f.Add(expect.Must(os.ReadFile("testdata/v1-member.bin")))
	f.Fuzz(func(t *testing.T, value []byte) {
		m, err := decode(value, false)
		if err != nil {
			return
		}
		list, p := expect.Must(m.list()), planFrom(m.spec, m.shapes)
		list.Test(list.Hasher.HashString("key"))
		if stored, planned := layer.TotalBytes(m.shapes), layer.TotalBytes(p.shapes); stored > uint64(len(value)) || planned > max(stored, maxMemberBytes) {
			t.Fatalf("%d bytes decode to %d and may grow to %d", len(value), stored, planned)
		}
	})
}
