package sidecar

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/bloomsync/bloomsync"
)

// Lookups and adds.

// outcome is the answers for a batch. With an error, the first settled of them hold, and so does each true one.
type outcome struct {
	answers []bool
	settled int
	err     error
}

func (c *conn) newOutcome(items int) outcome {
	c.answers = slices.Grow(c.answers[:0], items)[:items]
	clear(c.answers)
	return outcome{answers: c.answers}
}

// report writes a reply for each answer.
func (c *conn) report(o outcome) {
	if o.err == nil {
		c.booleans(o.answers...)
		return
	}
	text := c.errorText(o.err)
	for i, answer := range o.answers {
		if answer || i < o.settled {
			c.booleans(answer)
		} else {
			c.failWith(text)
		}
	}
}

// reportArray fails the whole command only if no answer would be lost with it.
func (c *conn) reportArray(o outcome) error {
	if errors.Is(o.err, errFull) {
		o.answers = o.answers[:o.settled+1] // RedisBloom stops at the first item that does not fit
	} else if o.err != nil && !slices.Contains(o.answers, true) {
		return o.err
	}
	c.array(len(o.answers))
	c.report(o)
	return nil
}

// isAbsent reports whether err is a missing filter that counts as an empty one, as in RedisBloom.
func (c *conn) isAbsent(name []byte, err error) bool {
	return errors.Is(err, bloomsync.ErrNotFound) && !errors.Is(err, bloomsync.ErrUndecided) && !slices.Contains(c.Required, string(name))
}

// lookUpItems also returns the filter that has answered. It involves the store only if the loaded filter cannot answer.
func (c *conn) lookUpItems(name []byte, items [][]byte, found []bool) (*entry, error) {
	test := func(e *entry, mayWait bool) error {
		if err := c.reserveForKeys(e, items); err != nil {
			return err
		}
		return e.Test(c.ctx, items, found, mayWait)
	}
	if e := c.findOpen(name); e != nil {
		e.markUsed()
		if err := test(e, false); err == nil || !errors.Is(err, ErrMustWait) && !e.isOutdated(err) {
			return e, err
		}
	}
	var last *entry
	err := c.callStore(name, func(ctx context.Context) error {
		return c.use(ctx, name, func(e *entry) error {
			last = e
			return test(e, true)
		})
	})
	return last, err
}

func (c *conn) test(name []byte, items [][]byte) outcome {
	o := c.newOutcome(len(items))
	if _, o.err = c.lookUpItems(name, items, o.answers); o.err != nil {
		if clear(o.answers); c.isAbsent(name, o.err) {
			o.err = nil
		}
	}
	return o
}

// add creates a missing filter, unless create is nil.
func (c *conn) add(name []byte, items [][]byte, create *Spec) outcome {
	o := c.newOutcome(len(items))
	attempt := func(e *entry) (err error) {
		clear(o.answers) // they were for a filter that is gone
		o.settled = 0
		if err := cmp.Or(c.checkRoom(c.ctx, 0, 0), c.reserveForKeys(e, items)); err != nil {
			return err
		} else if !e.fixed.Load() {
			return e.Add(c.ctx, items, o.answers)
		}
		o.settled, err = addUntilFull(c.ctx, e, items, o.answers)
		return err
	}
	o.err = c.callStore(name, func(ctx context.Context) error {
		if err := c.use(ctx, name, attempt); !c.isAbsent(name, err) {
			return err
		} else if create == nil {
			return errNotFound
		}
		if err := c.create(ctx, string(name), *create); err != nil && !errors.Is(err, ErrExists) {
			return err
		}
		return c.use(ctx, name, attempt)
	})
	return o
}

func (c *conn) existsMany(args [][]byte) error { return c.reportArray(c.test(args[0], args[1:])) }

func (c *conn) addMany(args [][]byte) error {
	return c.reportArray(c.add(args[0], args[1:], &c.Default))
}
