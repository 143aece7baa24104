package sidecar

import (
	"context"
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	// ownBytes is what each connection may use for requests. More comes from the shared budget.
	ownBytes    = 64 << 10
	budgetBytes = 256 << 20
	// bytesPerArg is an argument's slice header, its answers, and its value as an integer key.
	bytesPerArg = 36
	// minGarbageBytes keeps a nearly full budget from forcing a collection for each request.
	minGarbageBytes = 8 << 20
)

const errBudget = refusal("OOM large requests and unread replies take 256 MiB, which is the limit; send the items in smaller batches")

// memoryBudget bounds the requests and unread replies of all connections. It also collects garbage
// that would pass the budget: the garbage collector alone would let the heap reach twice its size.
type memoryBudget struct {
	free *semaphore.Weighted

	mu        sync.Mutex
	usedBytes int
	// At the last forced collection: usedBytes, and the process's total of allocations.
	baseBytes      int
	baseAllocation uint64
}

func newMemoryBudget() *memoryBudget { return &memoryBudget{free: semaphore.NewWeighted(budgetBytes)} }

// acquire waits for up to timeout, which may be 0.
func (b *memoryBudget) acquire(bytes int, timeout time.Duration) bool {
	if !b.free.TryAcquire(int64(bytes)) {
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		defer cancel()
		if b.free.Acquire(ctx, int64(bytes)) != nil {
			return false
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if uint64(b.baseBytes+bytes)+readAllocatedBytes()-b.baseAllocation > budgetBytes+minGarbageBytes {
		debug.FreeOSMemory()
		b.baseBytes, b.baseAllocation = b.usedBytes, readAllocatedBytes()
	}
	b.usedBytes += bytes
	return true
}

// readAllocatedBytes returns the total of all heap allocations since the process started.
func readAllocatedBytes() uint64 {
	samples := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(samples)
	return samples[0].Value.Uint64()
}

// release requires that the memory is no longer referenced.
func (b *memoryBudget) release(bytes int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.usedBytes -= bytes
	b.free.Release(int64(bytes))
}

// reserveMemory sets the connection's share of the budget to its buffers and extraBytes. It precedes
// each allocation whose size a client chooses, and reserveMemory(0) releases what is no longer held.
func (c *conn) reserveMemory(extraBytes int) error {
	required := extraBytes + cap(c.in) + cap(c.queued) + bytesPerArg*(cap(c.parser.args)+cap(c.run.items))
	required = max(0, required-ownBytes)
	if required > c.reservedBytes && !c.budget.acquire(required-c.reservedBytes, 0) {
		return errBudget
	} else if required < c.reservedBytes {
		c.budget.release(c.reservedBytes - required)
	}
	c.reservedBytes = required
	return nil
}

// growArgs makes room for the arguments of a request that has fully arrived.
func (c *conn) growArgs(count int) ([][]byte, error) {
	if err := c.reserveMemory(count * bytesPerArg); err != nil {
		return nil, err
	}
	return make([][]byte, count), nil
}

// dropArgs frees the slices that point into a request buffer, which would otherwise keep it alive.
func (c *conn) dropArgs() { c.parser.args, c.run.items, c.answers = nil, nil, nil }

// resizeInput moves the start of a request to a new buffer of size bytes. Shrinking always succeeds.
func (c *conn) resizeInput(start []byte, size int) error {
	c.dropArgs()
	if size > cap(c.in) {
		if err := c.reserveMemory(size); err != nil {
			return err
		}
	}
	c.in = append(make([]byte, 0, size), start...)
	return c.reserveMemory(0)
}

// trimBuffers frees what an idle connection has kept for its next request.
func (c *conn) trimBuffers() {
	if cap(c.in) > ownBytes/2 && len(c.in) < ownBytes/2 {
		c.in = append(make([]byte, 0, ownBytes/2), c.in...)
	}
	c.dropArgs()
	_ = c.reserveMemory(0) // it only releases
}

// reserveForKeys covers the copy that a filter in lower case makes of items.
func (c *conn) reserveForKeys(e *entry, items [][]byte) error {
	if !e.lowerCase.Load() {
		return nil
	}
	const sliceHeaderBytes = 24
	bytes := 0
	for _, item := range items {
		bytes += sliceHeaderBytes + (len(item)+7)&^7
	}
	_ = c.reserveMemory(0) // the previous command's copy is garbage
	return c.reserveMemory(bytes)
}
