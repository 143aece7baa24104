package probe

import (
	"iter"
	"unsafe"
)

// maxBatchBytes bounds the copies that InBatches makes.
const maxBatchBytes = 1 << 20

// InBatches passes keys to add, at most size at a time, until add fails. It
// copies slices of bytes, since an iterator may reuse its buffer. add must keep no key.
func InBatches[K Key](keys iter.Seq[K], size int, add func([]K) error) (err error) {
	var (
		batch  []K
		copies []byte
	)
	isSlice := TypeFor[K]().IsSlice()
	for key := range keys {
		if isSlice {
			start, bytes := len(copies), (*[]byte)(unsafe.Pointer(&key))
			copies = append(copies, *bytes...)
			*bytes = copies[start:]
		}
		if batch = append(batch, key); len(batch) == size || len(copies) >= maxBatchBytes {
			if err = add(batch); err != nil {
				return err
			}
			batch, copies = batch[:0], copies[:0]
		}
	}
	return add(batch)
}
