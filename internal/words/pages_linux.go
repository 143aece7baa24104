package words

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

const hugePage = 2 << 20

// Prepare takes a new array of zeros. It asks for huge pages,
// which spare a lookup in a large array its TLB
// miss. A small array's pages are written once instead: adders read before they
// write, and would fault twice on each.
func Prepare(a Array) {
	if 8*len(a) < 2*hugePage {
		for i, words := 0, a.private(); i < len(words); i += 4096 / 8 {
			words[i] = 0
		}
		return
	}
	b := unsafe.Slice((*byte)(unsafe.Pointer(&a[0])), 8*len(a))
	b = b[-uintptr(unsafe.Pointer(&b[0]))%hugePage:]
	_ = unix.Madvise(b[:len(b)/hugePage*hugePage], unix.MADV_HUGEPAGE) // only advice; some kernels lack it
}
