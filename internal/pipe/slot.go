package pipe

import (
	"strconv"
	"strings"
	"sync"
)

const slots = 16384

// slot is the Cluster specification's: CRC-16/XMODEM of the hash tag, or of the
// whole key if it has none. go-redis does not export its own.
func slot(key string) int {
	if _, rest, opened := strings.Cut(key, "{"); opened {
		if tag, _, closed := strings.Cut(rest, "}"); closed && tag != "" {
			key = tag
		}
	}
	var crc uint16
	for i := range len(key) {
		crc ^= uint16(key[i]) << 8
		for range 8 {
			crc = crc<<1 ^ crc>>15*0x1021
		}
	}
	return int(crc) % slots
}

var tagsBySlot = sync.OnceValue(func() *[slots]int32 {
	var tags [slots]int32
	for n, left := int32(1), slots; left > 0; n++ {
		if tag := &tags[slot(strconv.Itoa(int(n)))]; *tag == 0 {
			*tag, left = n, left-1
		}
	}
	return &tags
})

// SameSlot returns a hash tag, with its braces, for the slot of any key. Braces
// around the key itself would not do if it has some of its own.
func SameSlot(key string) string { return "{" + strconv.Itoa(int(tagsBySlot()[slot(key)])) + "}" }
