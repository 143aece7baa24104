package words

import (
	"bytes"
	"io"
)

// blockBytes is how much is copied at a time; it stays in the L2 cache.
const blockBytes = 256 << 10

// Write streams a copy of a to w.
func (a Array) Write(w io.Writer) (err error) {
	block := make([]byte, min(blockBytes, 8*len(a)))
	for len(a) > 0 && err == nil {
		n := min(len(a), len(block)/8)
		a[:n].Encode(block)
		_, err = w.Write(block[:8*n])
		a = a[n:]
	}
	return err
}

// Read reads size bytes into a new Array. A header can claim any size, so a
// thirty-second of it must arrive before all of it is allocated.
func Read(r io.Reader, size uint64) (Array, error) {
	var arrived []io.Reader
	for left := size / 32 / blockBytes; left > 0; left-- {
		block, err := allocate[byte](blockBytes)
		if err == nil {
			_, err = io.ReadFull(r, block)
		}
		if err != nil {
			return nil, err
		}
		arrived = append(arrived, bytes.NewReader(block))
	}
	a, err := New(size)
	r = io.MultiReader(append(arrived, r)...)
	block := make([]byte, min(blockBytes, 8*len(a)))
	for rest := a; len(rest) > 0 && err == nil; {
		n, wanted := min(len(rest), len(block)/8), min(size, uint64(len(block)))
		clear(block[wanted:])
		_, err = io.ReadFull(r, block[:wanted])
		rest[:n].Decode(block)
		rest, size = rest[n:], size-wanted
	}
	return a, err
}
