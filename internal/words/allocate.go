package words

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/bloomsync/bloomsync/internal/fault"
)

// checkIntervalBytes is how much small arrays may allocate between two checks, which cost system calls.
const checkIntervalBytes = 4 << 20

var (
	uncheckedBytes atomic.Uint64
	// checkMutex keeps two goroutines from passing the check on the same free memory.
	checkMutex sync.Mutex
)

// allocate is make that returns ErrTooLarge where the kernel would refuse the memory, which is fatal inside make.
func allocate[T any](length int) ([]T, error) {
	bytes := uint64(length) * uint64(unsafe.Sizeof(*new(T)))
	if uncheckedBytes.Add(bytes) < checkIntervalBytes {
		return make([]T, length), nil
	}
	checkMutex.Lock()
	defer checkMutex.Unlock()
	if err := checkAvailable(bytes); err != nil {
		uncheckedBytes.Add(-bytes) // so that a smaller array can still pass
		return nil, fault.New(fault.ErrTooLarge, "insufficient memory for %d bytes: %w", bytes, err)
	}
	uncheckedBytes.Store(0)
	return make([]T, length), nil
}
