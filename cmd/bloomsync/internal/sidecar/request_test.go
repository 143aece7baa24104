package sidecar

import (
	"bytes"
	"errors"
	"fmt"
	"testing"

	"github.com/tidwall/redcon"
)

func makeArgs(count int) ([][]byte, error) { return make([][]byte, count), nil }

// FuzzRequests checks that a request reads the same at once, byte by byte, and by redcon.
func FuzzRequests(f *testing.F) {
	for _, text := range []string{"*2\r\n$4\r\necho\r\n$0\r\n\r\n*0\r\nping 'a b'\r\n", "*1\r\n$9223372036854775807\r\n", "*1\r\n$-1\r\n", "$1 x\r\n", `a  "b\n\" c" '' d` + "\r\n", "*1\r\n$1\r\nab\r\n"} {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		const limit = 300
		for whole, trickled := &(parser{growArgs: makeArgs}), &(parser{growArgs: makeArgs}); len(data) > 0; {
			args, size, err := whole.next(data, limit)
			var (
				later     [][]byte
				laterSize int
				laterErr  error
			)
			for n := 1; n <= len(data) && laterSize == 0 && laterErr == nil; n++ {
				later, laterSize, laterErr = trickled.next(bytes.Clone(data[:n]), limit)
			}
			if got, want := fmt.Sprintf("%q %d %v", later, laterSize, laterErr), fmt.Sprintf("%q %d %v", args, size, err); got != want {
				t.Fatalf("byte by byte %s, and at once %s", got, want)
			}
			if errors.Is(err, protocolError("unbalanced quotes in request")) {
				if _, _, _, _, err := redcon.ReadNextCommand(data, nil); err == nil {
					t.Fatal("redcon accepts the quotes")
				}
			}
			if size == 0 {
				if err == nil && len(data) > limit+32 {
					t.Fatalf("it waits for more than %d bytes", len(data))
				}
				return
			}
			if complete, want, _, rest, _ := redcon.ReadNextCommand(data[:size], nil); !complete || len(rest) > 0 || fmt.Sprintf("%q", want) != fmt.Sprintf("%q", args) {
				t.Fatalf("%q, and redcon %q", args, want)
			}
			data = data[size:]
		}
	})
}
