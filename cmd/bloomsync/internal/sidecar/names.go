package sidecar

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/bloomsync/bloomsync"
)

// Redis's commands for any key, which here is a filter.

// found turns a missing filter into false.
func found(err error) (bool, error) {
	if errors.Is(err, bloomsync.ErrNotFound) {
		return false, nil
	}
	return err == nil, err
}

// count replies with the number of names for which do finds a filter.
func (c *conn) count(names [][]byte, do func(name string) error) error {
	var n int64
	for _, name := range names {
		exists, err := found(c.callStore(name, func(context.Context) error { return do(string(name)) }))
		if err != nil {
			return err
		}
		n += oneIf(exists)
	}
	c.integer(n)
	return nil
}

func (c *conn) countExisting(names [][]byte) error {
	return c.count(names, func(name string) error {
		_, err := c.getTTL(c.ctx, name)
		return err
	})
}

func (c *conn) deleteAll(names [][]byte) error {
	return c.count(names, func(name string) error { return c.delete(c.ctx, name) })
}

func (c *conn) timeToLive(args [][]byte) error {
	var ttl time.Duration
	err := c.callStore(args[0], func(ctx context.Context) (err error) {
		ttl, err = c.getTTL(ctx, string(args[0]))
		return err
	})
	switch exists, err := found(err); {
	case err != nil:
		return err
	case !exists:
		c.integer(-2)
	case ttl == 0:
		c.integer(-1)
	default:
		c.integer(int64(ttl.Round(time.Second) / time.Second))
	}
	return nil
}

func (c *conn) persist(args [][]byte) error {
	return c.count(args, func(name string) error {
		if ttl, err := c.getTTL(c.ctx, name); err != nil {
			return err
		} else if ttl == 0 {
			return bloomsync.ErrNotFound // it counts as none
		}
		return c.setTTL(c.ctx, name, 0)
	})
}

func (c *conn) expireSeconds(args [][]byte) error      { return c.expire(args, time.Second) }
func (c *conn) expireMilliseconds(args [][]byte) error { return c.expire(args, time.Millisecond) }

func (c *conn) expire(args [][]byte, unit time.Duration) error {
	only := map[string]bool{}
	for _, arg := range args[2:] {
		if !is(arg, "nx") && !is(arg, "xx") && !is(arg, "gt") && !is(arg, "lt") {
			return refusal(fmt.Sprintf("ERR Unsupported option %.64s", arg))
		}
		only[strings.ToLower(string(arg))] = true
	}
	n, isNumber := parseInteger(args[1])
	switch {
	case only["nx"] && len(only) > 1:
		return refusal("ERR NX and XX, GT or LT options at the same time are not compatible")
	case only["gt"] && only["lt"]:
		return refusal("ERR GT and LT options at the same time are not compatible")
	case !isNumber:
		return errInteger
	case n > int64(math.MaxInt64/2/unit):
		return refusal("ERR invalid expire time; the limit is 146 years")
	}
	ttl := time.Duration(max(0, n)) * unit
	return c.count(args[:1], func(name string) error {
		if len(only) > 0 {
			old, err := c.getTTL(c.ctx, name)
			if err != nil {
				return err
			} else if only["nx"] && old != 0 || only["xx"] && old == 0 || only["gt"] && (old == 0 || ttl <= old) || only["lt"] && old != 0 && ttl >= old {
				return bloomsync.ErrNotFound // it counts as none
			}
		}
		if ttl == 0 {
			return c.delete(c.ctx, name)
		}
		return c.setTTL(c.ctx, name, ttl)
	})
}
