package probe

import (
	"encoding/binary"
	"strings"
	"unicode/utf8"
	"unsafe"
)

// LowerCaseSeed marks a filter whose keys are converted as by strings.ToLower before they are hashed.
const LowerCaseSeed = 0x666f6c6463617365 // "foldcase"

// LowerCase reports whether the filter has LowerCaseSeed.
func (h Hasher) LowerCase() bool { return h.Seed == LowerCaseSeed }

// isLowerCaseASCII reports whether key has only ASCII bytes, none of them from 'A' to 'Z'.
func isLowerCaseASCII(key string) bool {
	const eachByte = 0x0101010101010101
	// For a byte under 0x80, the two sums differ in their top bit only from 'A' to 'Z'.
	flag := func(w uint64) uint64 { return w | (w+(0x80-'A')*eachByte)&^(w+(0x7f-'Z')*eachByte) }
	var flags uint64
	if b := unsafe.Slice(unsafe.StringData(key), len(key)); len(b) >= 8 {
		flags = flag(binary.LittleEndian.Uint64(b[len(b)-8:]))
		for ; len(b) > 8; b = b[8:] {
			flags |= flag(binary.LittleEndian.Uint64(b))
		}
	} else {
		for _, c := range b {
			flags |= flag(uint64(c))
		}
	}
	return flags&(0x80*eachByte) == 0
}

// hashLowerCased hashes strings.ToLower(key). It allocates only for a key that is long or not ASCII.
func (h Hasher) hashLowerCased(key string) Digest {
	var buffer [256]byte
	lower, allBits := append(buffer[:0], key...), byte(0)
	for i, c := range lower {
		allBits |= c
		if 'A' <= c && c <= 'Z' {
			lower[i] = c + 'a' - 'A'
		}
	}
	if allBits >= utf8.RuneSelf {
		return h.hashBytes(strings.ToLower(strings.Clone(key))) // without the copy, every caller's key would escape
	}
	return h.hashBytes(unsafe.String(unsafe.SliceData(lower), len(lower)))
}

// rehashMixedCase corrects the digests that a batch kernel has made of keys as they are.
func (h Hasher) rehashMixedCase(keys Keys, digests []Digest) {
	for i := range digests {
		if key := keys.Type.Bytes(keys.From(i).First); !isLowerCaseASCII(key) {
			digests[i] = h.hashLowerCased(key)
		}
	}
}
