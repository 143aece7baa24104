package words

import (
	"testing"

	"github.com/bloomsync/bloomsync/internal/expect"
)

func BenchmarkNew_TinyArray(b *testing.B) {
	for b.Loop() {
		expect.Must(New(256))
	}
}
