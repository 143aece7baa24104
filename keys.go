package bloomsync

import (
	"reflect"
	"strings"
	"unsafe"

	"github.com/bloomsync/bloomsync/internal/probe"
)

// Key is the types that a filter can hold. A string, a []byte and an array such
// as uuid.UUID or a SHA-1 or SHA-256 sum are the same key if their bytes are. So
// is an integer in any of its Go types. Stored filters open as any type of their kind.
type Key interface {
	~string | ~[]byte | ~[16]byte | ~[20]byte | ~[32]byte | ~int | ~int32 | ~int64 | ~uint | ~uint32 | ~uint64
}

// one views a single key as a batch.
func one[K Key](t probe.KeyType, key *K) probe.Keys {
	return probe.Keys{Type: t, First: unsafe.Pointer(key), Len: 1}
}

// detach returns text that only key has, and key free of its caller's buffer.
func detach[K Key](t probe.KeyType, key K) (string, K) {
	text := strings.Clone(t.Bytes(unsafe.Pointer(&key)))
	if reflect.TypeFor[K]().Kind() == reflect.Slice {
		*(*[]byte)(unsafe.Pointer(&key)) = []byte(text)
	}
	return text, key
}

// runInlined calls body. It makes its caller cheap enough to inline whatever the size
// of body, which the compiler then inlines too. A call less is a fifth of a lookup.
// It is not inlined within itself.
func runInlined[R any](body func() R) R { return body() }

// asBytes returns the bytes of *key, unless it is an integer. On 64-bit
// systems its conditions are constants, so that only one branch is compiled.
func asBytes[K Key](t probe.KeyType, key *K) (bytes string, isBytes bool) {
	if unsafe.Alignof(*key) == 1 {
		return unsafe.String((*byte)(unsafe.Pointer(key)), unsafe.Sizeof(*key)), true
	}
	if unsafe.Sizeof(*key) > 8 || unsafe.Sizeof("") == 8 && !t.Inline() {
		return *(*string)(unsafe.Pointer(key)), true
	}
	return "", false
}

// asInteger returns *key, which must be an integer, as 64 bits.
func asInteger[K Key](t probe.KeyType, key *K) uint64 {
	if unsafe.Sizeof(*key) == 8 {
		return *(*uint64)(unsafe.Pointer(key))
	}
	return t.Widen(unsafe.Pointer(key))
}
