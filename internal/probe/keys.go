package probe

import (
	"reflect"
	"unsafe"
)

// KeyType says how to read a key through a pointer to it. Generic code is
// compiled in its caller's package, where little of this one can be inlined,
// so the typed API passes a pointer to non-generic code.
type KeyType uint8

const (
	stringKey KeyType = iota
	bytesKey          // its header starts as a string's does
	word64Key
	int32Key
	uint32Key
	// The value for an array of bytes is its size.
)

// Key is bloomsync.Key.
type Key interface {
	~string | ~[]byte | ~int | ~int32 | ~int64 | ~uint | ~uint32 | ~uint64 | ~[16]byte | ~[20]byte | ~[32]byte
}

// TypeFor returns K's KeyType.
func TypeFor[K Key]() KeyType {
	t := reflect.TypeFor[K]()
	switch kind := t.Kind(); {
	case kind == reflect.String:
		return stringKey
	case kind == reflect.Slice:
		return bytesKey
	case kind == reflect.Array:
		return KeyType(t.Size())
	case t.Size() == 8:
		return word64Key
	case kind == reflect.Int || kind == reflect.Int32:
		return int32Key
	default:
		return uint32Key
	}
}

// Integer reports whether the keys are integers.
func (k KeyType) Integer() bool { return k > bytesKey && k <= uint32Key }

// IsSlice reports whether the keys are slices of bytes, which their caller may change.
func (k KeyType) IsSlice() bool { return k == bytesKey }

// Inline reports whether a key is its own bytes, and not a pointer to them.
func (k KeyType) Inline() bool { return k > bytesKey }

// Size is the distance between keys in a slice.
func (k KeyType) Size() uintptr {
	if k > uint32Key {
		return uintptr(k)
	}
	return [...]uintptr{unsafe.Sizeof(""), unsafe.Sizeof([]byte{}), 8, 4, 4}[k]
}

// Widen returns the integer *key as 64 bits, so that it is the same key in every Go type.
func (k KeyType) Widen(key unsafe.Pointer) uint64 {
	switch k {
	case word64Key:
		return *(*uint64)(key)
	case int32Key:
		return uint64(*(*int32)(key))
	default:
		return uint64(*(*uint32)(key))
	}
}

// Bytes returns the bytes of *key, without copying them. An integer's are in the machine's order.
func (k KeyType) Bytes(key unsafe.Pointer) string {
	if !k.Inline() {
		return *(*string)(key)
	}
	return unsafe.String((*byte)(key), k.Size())
}

// Keys is a slice of keys of any type.
type Keys struct {
	Type  KeyType
	First unsafe.Pointer
	Len   int
}

// KeysOf returns keys as Keys. t must be TypeFor[K], which is too slow to call for each batch.
func KeysOf[K Key](t KeyType, keys []K) Keys {
	return Keys{t, unsafe.Pointer(unsafe.SliceData(keys)), len(keys)}
}

// SliceResults returns the part of results for n keys.
func SliceResults(n int, results []bool) []bool {
	if len(results) < n {
		panic("bloomsync: the slice for the results is shorter than the slice of keys")
	}
	return results[:n]
}

// From returns the keys from index i on. i must be below Len.
func (k Keys) From(i int) Keys {
	return Keys{k.Type, unsafe.Add(k.First, uintptr(i)*k.Type.Size()), k.Len - i}
}

// Clone returns keys that share no memory with k.
func (k Keys) Clone() Keys {
	if k.Type.Integer() {
		words := make([]uint64, k.Len)
		for i := range words {
			words[i] = k.Type.Widen(k.From(i).First)
		}
		return Keys{word64Key, unsafe.Pointer(unsafe.SliceData(words)), k.Len}
	}
	texts := make([]string, k.Len)
	for i := range texts {
		texts[i] = string(append([]byte(nil), k.Type.Bytes(k.From(i).First)...))
	}
	return Keys{stringKey, unsafe.Pointer(unsafe.SliceData(texts)), k.Len}
}

// Concat joins the results of Clone, of one kind of key.
func Concat(clones []Keys) Keys {
	if clones[0].Type == word64Key {
		return concat[uint64](clones)
	}
	return concat[string](clones)
}

func concat[K uint64 | string](parts []Keys) Keys {
	var all []K
	for _, part := range parts {
		all = append(all, unsafe.Slice((*K)(part.First), part.Len)...)
	}
	return KeysOf(parts[0].Type, all)
}
