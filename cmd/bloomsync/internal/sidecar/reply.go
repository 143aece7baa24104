package sidecar

import (
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/redcon"

	"github.com/bloomsync/bloomsync"
)

func (c *conn) ok()                { c.out = redcon.AppendOK(c.out) }
func (c *conn) status(text string) { c.out = redcon.AppendString(c.out, text) }
func (c *conn) bulk(text string)   { c.out = redcon.AppendBulkString(c.out, text) }
func (c *conn) integer(n int64)    { c.out = redcon.AppendInt(c.out, n) }
func (c *conn) array(n int)        { c.out = redcon.AppendArray(c.out, n) }

// redcon has only RESP2, and these three differ in RESP3.

func (c *conn) null() {
	if c.resp3 {
		c.out = append(c.out, "_\r\n"...)
	} else {
		c.out = redcon.AppendNull(c.out)
	}
}

func (c *conn) pairs(n int) {
	if c.resp3 {
		c.out = append(strconv.AppendInt(append(c.out, '%'), int64(n), 10), "\r\n"...)
	} else {
		c.array(2 * n)
	}
}

func (c *conn) booleans(values ...bool) {
	mark, letters := byte(':'), [2]byte{'0', '1'}
	if c.resp3 {
		mark, letters = '#', [2]byte{'f', 't'}
	}
	for len(values) > 0 {
		out, count := c.out, min(len(values), 1024)
		for _, value := range values[:count] {
			out = append(out, mark, letters[oneIf(value)&1], '\r', '\n')
		}
		c.out, values = out, values[count:]
		c.flushIfFull()
	}
}

// writeLargeBulk sends value in parts, so that it is not copied whole.
func (c *conn) writeLargeBulk(value []byte) {
	c.out = append(strconv.AppendInt(append(c.out, '$'), int64(len(value)), 10), "\r\n"...)
	for part := range slices.Chunk(value, 8<<10) {
		c.out = append(c.out, part...)
		c.flushIfFull()
	}
	c.out = append(c.out, "\r\n"...)
}

func oneIf(condition bool) int64 {
	if condition {
		return 1
	}
	return 0
}

// refusal is an error reply, word for word.
type refusal string

func (r refusal) Error() string { return string(r) }

const (
	errNotFound = refusal("ERR not found")
	errInteger  = refusal("ERR value is not an integer or out of range")
	errSyntax   = refusal("ERR syntax error")
)

var errArity = errors.New("wrong number of arguments")

func (c *conn) fail(err error) { c.failWith(c.errorText(err)) }

func (c *conn) failWith(text string) {
	c.errors.Add(1)
	c.out = redcon.AppendError(c.out, text)
	c.flushIfFull()
}

// oneLine keeps joined errors apart in a reply, which cannot have a line break.
var oneLine = strings.NewReplacer("bloomsync: ", "", "\n", "; ")

func (c *conn) errorText(err error) string {
	if text, ok := errors.AsType[refusal](err); ok {
		return string(text)
	}
	code := "ERR "
	// Some clients repeat a command on TRYAGAIN. A repeated add would hide that its outcome was unknown.
	if errors.Is(err, bloomsync.ErrTryAgain) && !errors.Is(err, bloomsync.ErrUndecided) {
		code = "TRYAGAIN "
	}
	return code + c.Redact(oneLine.Replace(err.Error()))
}
