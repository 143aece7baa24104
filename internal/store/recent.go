package store

import (
	"context"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/protocol"
)

// The keys that a rebuild carries over; protocol/recent.go says why.

// The recent keys are two streams. When the newer one is full, it takes the place of the older.
const newerRecent, olderRecent = "recent", "recent:older"

// ReadRecent passes the packed digests with stamps from first on to take. It returns
// the stamp of the last key that the list lacks, or 0 if it has all.
func (f *Filter) ReadRecent(ctx context.Context, first protocol.Stamp, take func(packed string)) (gap protocol.Stamp, err error) {
	const entries = 256
	var remembered *redis.StringCmd
	if err := f.Client.Read(ctx, func(b *pipe.Batch) { remembered = b.HGet(ctx, f.key("meta"), "remembered") }); err != nil {
		return 0, err
	}
	text, _, _ := strings.Cut(remembered.Val(), ":")
	last, _ := strconv.ParseInt(text, 10, 64) // there is none before the first key
	var cursor protocol.Position
	for int64(max(cursor.Stamp, first-1)) < last {
		var newer, older *redis.XMessageSliceCmd
		from := protocol.Position{Stamp: max(cursor.Stamp+1, first)}.String()
		err := f.Client.Read(ctx, func(b *pipe.Batch) { // in this order no entry is missed if the newer one fills meanwhile
			newer, older = b.XRangeN(ctx, f.key(newerRecent), from, "+", entries), b.XRangeN(ctx, f.key(olderRecent), from, "+", entries)
		})
		if err != nil {
			return 0, err
		}
		page := older.Val()
		if len(page) == 0 {
			page = newer.Val()
		}
		if len(page) == 0 {
			return protocol.Stamp(last), nil
		}
		for _, message := range page {
			at, err := protocol.ParsePosition(message.ID)
			if err != nil {
				return 0, err
			}
			if prev := protocol.Stamp(at.Token); prev != cursor.Stamp && prev >= first {
				gap = min(prev, at.Stamp)
			}
			packed, _ := message.Values["digests"].(string)
			take(packed)
			cursor = at
		}
	}
	return gap, nil
}

func (f *Filter) pinsKey(hour int64) string { return f.key("pins:" + strconv.FormatInt(hour, 10)) }

// Pin stores packed digests under a name, in the hash of an hour.
func (f *Filter) Pin(ctx context.Context, hour int64, name, packed string, expiry int64) (isNew bool, err error) {
	return f.Client.Eval(ctx, pinScript, []string{f.pinsKey(hour)}, name, packed, expiry).Bool()
}

// Unpin undoes Pin.
func (f *Filter) Unpin(ctx context.Context, hour int64, names []string) error {
	return f.Client.Run(ctx, func(b *pipe.Batch) { b.HDel(ctx, f.pinsKey(hour), names...) })
}

// ReadPins passes the packed digests of each pin to take.
func (f *Filter) ReadPins(ctx context.Context, take func(packed string)) error {
	var hashes []*redis.MapStringStringCmd
	err := f.Client.Read(ctx, func(b *pipe.Batch) {
		hashes = nil
		for _, hour := range protocol.PinHours(time.Now()) {
			hashes = append(hashes, b.HGetAll(ctx, f.pinsKey(hour)))
		}
	})
	for i := 0; i < len(hashes) && err == nil; i++ {
		for _, packed := range hashes[i].Val() {
			take(packed)
		}
	}
	return err
}

// DropPins removes all pins.
func (f *Filter) DropPins(ctx context.Context) error {
	return f.Client.Run(ctx, func(b *pipe.Batch) {
		for _, hour := range protocol.PinHours(time.Now()) {
			b.Unlink(ctx, f.pinsKey(hour))
		}
	})
}
