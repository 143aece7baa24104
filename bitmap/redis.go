package bitmap

import (
	"context"
	"crypto/rand"
	_ "embed"
	"encoding/binary"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/words"
)

const (
	chunkBytes = 1 << 20
	// uploadLife is how long an upload may take, and outlives a writer that dies.
	uploadLife = time.Hour
)

//go:embed commit.lua
var commitSource string

var (
	commitScript = pipe.Script(pipe.BitFunctions, commitSource)
	// The upload is made at full length: a string that grows takes up to twice the memory.
	beginScript = pipe.Script(`redis.call('SETRANGE', KEYS[1], ARGV[1], '\0') return redis.call('PEXPIRE', KEYS[1], ARGV[2])`)
)

// flipBytes reverses the bits within each byte: Redis counts them from the top.
func flipBytes(w uint64) uint64 {
	w = w>>1&0x5555555555555555 | w&0x5555555555555555<<1
	w = w>>2&0x3333333333333333 | w&0x3333333333333333<<2
	return w>>4&0x0f0f0f0f0f0f0f0f | w&0x0f0f0f0f0f0f0f0f<<4
}

func notAString(key string) error {
	return fault.WrongType("key %q is not a string; under bitmap-default-roaring, SETBIT from other clients makes a Roaring bitmap, which is not supported", key)
}

// Load reads key, which may have been written with SETBIT, into a bitmap of the
// given size, or with size 0, of the string's size. A missing key is
// ErrNotFound, and a set ID past the size ErrTooLarge.
//
// A string over 1 MiB is read in parts, so writes during the call may be seen
// in some parts and not in others.
func Load(ctx context.Context, rdb redis.UniversalClient, key string, size uint64) (*Bitmap, error) {
	client, err := pipe.Check(rdb)
	if err != nil {
		return nil, err
	}
	length, err := lengthOf(ctx, client, key)
	if err != nil {
		return nil, err
	}
	if size == 0 {
		size = 8 * uint64(length)
	}
	b, err := New(size)
	if err != nil {
		return nil, err
	}
	buffer := make([]byte, min(chunkBytes, length)+8)
	plain := make([]uint64, len(buffer)/8)
	overflows := false
	for start := int64(0); start < length; start += chunkBytes {
		n := int(min(chunkBytes, length-start))
		var read *redis.ZeroCopyStringCmd
		err := client.Read(ctx, func(batch *pipe.Batch) { read = batch.ReadRange(key, start, buffer[:n+pipe.RangeSlack]) })
		if err != nil {
			return nil, err
		}
		if read.Val() != n {
			return nil, fault.Also(fault.New(fault.ErrCorrupt, "key %q was deleted or cut short while it was being read", key), fault.ErrInterrupted)
		}
		clear(buffer[n:])
		chunk, into := plain[:(n+7)/8], b.words[min(int(start/8), len(b.words)):]
		for i := range chunk {
			chunk[i] = flipBytes(binary.LittleEndian.Uint64(buffer[8*i:]))
		}
		fits := min(len(chunk), len(into))
		into[:fits].CopyFrom(words.Of(chunk))
		overflows = overflows || words.Of(chunk[fits:]).Count() > 0
	}
	if b.clearPastSize() || overflows {
		return nil, fault.New(fault.ErrTooLarge, "key %q has IDs that do not fit in a bitmap of size %d; size %d holds them all", key, size, 8*length)
	}
	return b, nil
}

func lengthOf(ctx context.Context, client pipe.Client, key string) (int64, error) {
	var exists, length *redis.IntCmd
	err := client.Read(ctx, func(batch *pipe.Batch) { exists, length = batch.Exists(ctx, key), batch.StrLen(ctx, key) })
	switch {
	case err != nil:
		return 0, err
	case length.Err() != nil:
		return 0, notAString(key)
	case exists.Val() == 0:
		return 0, fault.New(fault.ErrNotFound, "key %q", key)
	}
	return length.Val(), nil
}

// Save merges b into key: it sets b's IDs and clears none. The key keeps its
// TTL. The bits are uploaded in parts and take effect all at once.
func Save(ctx context.Context, rdb redis.UniversalClient, key string, b *Bitmap) error {
	return write(ctx, rdb, key, b, "merge")
}

// Replace makes key hold exactly b's IDs, all at once. Like SET, it removes the key's TTL.
func Replace(ctx context.Context, rdb redis.UniversalClient, key string, b *Bitmap) error {
	return write(ctx, rdb, key, b, "replace")
}

func write(ctx context.Context, rdb redis.UniversalClient, key string, b *Bitmap, mode string) error {
	client, err := pipe.Check(rdb)
	if err != nil {
		return err
	}
	if b == nil {
		return fault.New(fault.ErrInvalid, "the bitmap is nil")
	}
	scratch := pipe.KeyPrefix + pipe.SameSlot(key) + ":upload:" + rand.Text()
	outcome, err := "", upload(ctx, client, scratch, b)
	if err == nil {
		outcome, err = client.Eval(ctx, commitScript, []string{key, scratch}, mode).Text()
	}
	if outcome == "done" {
		return nil
	}
	pipe.CleanUp(ctx, func(ctx context.Context) { client.Do(ctx, "unlink", scratch) }) // it also expires
	switch {
	case err != nil:
		return err
	case outcome == "lost":
		return fault.New(fault.ErrInterrupted, "Redis lost the upload for key %q, or the reply to it", key)
	}
	return notAString(key)
}

func upload(ctx context.Context, client pipe.Client, key string, b *Bitmap) error {
	length := int((b.size + 7) / 8)
	err := client.Eval(ctx, beginScript, []string{key}, max(0, length-1), uploadLife.Milliseconds()).Err()
	buffer := make([]byte, min(chunkBytes, 8*len(b.words)))
	for start := 0; start < length && err == nil; start += chunkBytes {
		n, set := min(chunkBytes, length-start), uint64(0)
		chunk := b.words[start/8:][:(n+7)/8]
		for i := range chunk {
			w := chunk[i].Load()
			binary.LittleEndian.PutUint64(buffer[8*i:], flipBytes(w))
			set |= w
		}
		if set != 0 {
			err = client.Do(ctx, "setrange", key, start, buffer[:n]).Err()
		}
	}
	return err
}
