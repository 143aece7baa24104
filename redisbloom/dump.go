package redisbloom

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/pipe"
	"github.com/bloomsync/bloomsync/internal/words"
)

// scanner is BF.SCANDUMP on one key.
type scanner func(iterator int64) (redis.ScanDump, error)

func scannerOf(ctx context.Context, client pipe.Client, key string) scanner {
	return func(iterator int64) (redis.ScanDump, error) {
		var cmd *redis.ScanDumpCmd
		err := client.Read(ctx, func(b *pipe.Batch) { cmd = b.BFScanDump(ctx, key, iterator) })
		if unknownCommand(err) && !unknownCommand(client.Do(ctx, "bf.exists", key, "").Err()) {
			return redis.ScanDump{}, fmt.Errorf("%w: it has BF commands but no BF.SCANDUMP, as valkey-bloom does, so its filters cannot be copied", ErrNoModule)
		}
		if err != nil {
			return redis.ScanDump{}, explain(err, key)
		}
		return cmd.Val(), explain(cmd.Err(), key)
	}
}

func unknownCommand(err error) bool { return redis.HasErrorPrefix(err, "unknown command") }

// explain turns RedisBloom's errors into ones that errors.Is can match.
func explain(err error, key string) error {
	switch {
	case err == nil:
		return nil
	case unknownCommand(err):
		return fmt.Errorf("%w: it has no BF commands", ErrNoModule) // the server's message would repeat the keys
	case redis.HasErrorPrefix(err, "not found"), redis.HasErrorPrefix(err, "no such key"):
		return fault.New(fault.ErrNotFound, "key %q", key)
	case pipe.WrongType(err):
		return fault.WrongType("key %q is not a RedisBloom filter", key)
	case redis.HasErrorPrefix(err, "non scaling filter is full"):
		return fmt.Errorf("%w: key %q", ErrFull, key)
	}
	return err
}

func (scan scanner) header() (*chain, error) {
	reply, err := scan(0)
	if err != nil {
		return nil, err
	}
	return parseHeader([]byte(reply.Data))
}

// chunks reads the bytes of the links. An iterator is one more than an offset into them.
type chunks struct {
	scan     scanner
	iterator int64
	current  strings.Reader
}

func (c *chunks) Read(p []byte) (int, error) {
	if c.current.Len() == 0 {
		reply, err := c.scan(c.iterator)
		if err != nil {
			return 0, err
		}
		if reply.Data == "" || reply.Iter != c.iterator+int64(len(reply.Data)) {
			return 0, io.ErrUnexpectedEOF
		}
		c.iterator = reply.Iter
		c.current.Reset(reply.Data)
	}
	return c.current.Read(p)
}

// readLinks reads c's links from index first on.
func (scan scanner) readLinks(c *chain, first int) error {
	r := &chunks{scan: scan, iterator: 1 + int64((&chain{links: c.links[:first]}).bytes())}
	for i := first; i < len(c.links); i++ {
		l := &c.links[i]
		var err error
		if l.bits, err = words.Read(r, l.Bytes); errors.Is(err, io.ErrUnexpectedEOF) {
			return fault.New(fault.ErrCorrupt, "the dump is cut short or out of order")
		} else if err != nil {
			return err
		}
		// Each counted item has set a bit of its own.
		if uint64(l.bits.Count()) < l.Items {
			return fault.New(fault.ErrCorrupt, "the dump has fewer bits than items")
		}
	}
	return nil
}

// dumpTries bounds a dump of a filter that keeps changing its shape.
const dumpTries = 4

// dump reads the filter that c, a fresh header, describes. A dump is not a
// snapshot, so the header is read again afterwards: the filter may have gained
// links, or the key may hold another filter.
func (scan scanner) dump(c *chain) (*chain, error) {
	for try, first := 1, 0; ; try++ {
		errLinks := scan.readLinks(c, first)
		if errLinks != nil && !errors.Is(errLinks, fault.ErrCorrupt) {
			return nil, errLinks
		}
		now, err := scan.header()
		switch {
		case err != nil:
			return nil, err
		case !now.follows(c) && try == dumpTries:
			return nil, errors.New("bloomsync: the filter is replaced faster than it can be read")
		case !now.follows(c):
			first = 0
		case errLinks != nil:
			return nil, errLinks
		case len(now.links) == len(c.links) || try == dumpTries:
			return c, nil // it has every key that was added before its header was read
		default:
			first = len(c.links) - 1 // which was still taking keys
			copy(now.links, c.links[:first])
		}
		c = now
	}
}
