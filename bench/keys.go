package main

import (
	"bytes"
	"encoding/binary"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"unsafe"
)

var wordsPath = flag.String("words", "/usr/share/dict/american-english-insane", "list of words, one a line, for keys that are made of words")

// block is how many keys are made, outside the timer, and then timed at once.
// Their order is new each time, so no branch predictor can learn their lengths.
const block = 100_000

// absent is added to a key's number to get one that no filter holds.
const absent = 1 << 40

// keyKind turns numbers into distinct keys.
type keyKind struct {
	name   string
	append func(b []byte, id uint64) []byte
}

// scatter is a bijection that makes the numbers of keys look random.
func scatter(x uint64) uint64 {
	x = (x ^ x>>31) * 0x7fb5d329728ea185
	x = (x ^ x>>27) * 0x81dadef4bc2dd44d
	return x ^ x>>33
}

var filler = bytes.Repeat([]byte("abcdefghijklmnopqrstuvwxyz"), 200)

func appendOfLength(b []byte, id uint64, length int) []byte {
	var number [8]byte
	binary.LittleEndian.PutUint64(number[:], id%absent<<1|id/absent&1|id/absent/2<<41)
	return append(append(b, filler[:max(0, length-8)]...), number[:min(8, length)]...)
}

func fixed(length int) keyKind {
	return keyKind{fmt.Sprint(length, " bytes"), func(b []byte, id uint64) []byte { return appendOfLength(b, id, length) }}
}

var dictionary = sync.OnceValue(func() [][]byte {
	list := bytes.Fields(must(os.ReadFile(*wordsPath)))
	rand.New(rand.NewPCG(1, 1)).Shuffle(len(list), func(i, j int) { list[i], list[j] = list[j], list[i] })
	return list
})

func appendWord(b []byte, choice uint64) []byte {
	return append(b, dictionary()[scatter(choice)%5000]...) // so few stay in the cache
}

var (
	uneven = keyKind{"12 to 91 bytes", func(b []byte, id uint64) []byte { return appendOfLength(b, id, 12+int(scatter(id)%80)) }}

	// realWords has as many keys as half the list; past that they get a number.
	realWords = keyKind{"words", func(b []byte, id uint64) []byte {
		half := uint64(len(dictionary()) / 2)
		b = append(b, dictionary()[id%absent%half*2+id/absent%2]...)
		if id%absent >= half {
			b = strconv.AppendUint(b, id%absent/half, 10)
		}
		return b
	}}

	emails = keyKind{"e-mail addresses", func(b []byte, id uint64) []byte {
		b = strconv.AppendUint(appendWord(b, 2*id), id%absent*2+id/absent, 36)
		return append(appendWord(append(b, '@'), 2*id+1), ".com"...)
	}}

	webURLs = keyKind{"URLs", func(b []byte, id uint64) []byte {
		b = append(appendWord(append(b, "https://www."...), 16*id), ".com"...)
		for i := range 1 + scatter(id)%8 {
			b = appendWord(append(b, '/'), 16*id+1+i)
		}
		return strconv.AppendUint(append(b, "?id="...), id%absent*2+id/absent, 10)
	}}
)

// keyMaker reuses its buffers: each call spoils the keys of the last.
type keyMaker struct {
	kind keyKind
	flat []byte
	last batch
}

func newKeyMaker(kind keyKind) *keyMaker { return &keyMaker{kind: kind} }

// batch is the same keys in each type.
type batch struct {
	bytes    [][]byte
	texts    []string
	ids      []uint64
	smallIDs []uint32
	arrays   [][16]byte // the last bytes of each
}

func (b batch) slice(from, to int) batch {
	return batch{b.bytes[from:to], b.texts[from:to], b.ids[from:to], b.smallIDs[from:to], b.arrays[from:to]}
}

func (m *keyMaker) make(n int, id func(i int) uint64) batch {
	b := m.last.slice(0, 0)
	m.flat = m.flat[:0]
	for i := range n {
		number, start := id(i), len(m.flat)
		m.flat = m.kind.append(m.flat, number)
		key := m.flat[start:]
		b.bytes, b.texts = append(b.bytes, key), append(b.texts, unsafe.String(&key[0], len(key)))
		var array [16]byte
		copy(array[:], key[max(0, len(key)-16):])
		b.arrays = append(b.arrays, array)
		b.ids, b.smallIDs = append(b.ids, number), append(b.smallIDs, uint32(number|number/absent<<31))
	}
	m.last = b
	return b
}

// sequence returns the next keys from number first, stopping before number end.
func (m *keyMaker) sequence(first, end int) batch {
	n := min(block, end-first)
	order := rand.Perm(n)
	return m.make(n, func(i int) uint64 { return uint64(first + order[i]) })
}

// lookups returns random keys, half of them among the first held.
func (m *keyMaker) lookups(held int) batch {
	return m.make(block, func(int) uint64 { return rand.Uint64N(uint64(held)) + absent*rand.Uint64N(2) })
}
