package sidecar

import "fmt"

// transaction is the state after MULTI. Its requests run in order at EXEC, but other
// clients' run between them. It is here because some clients wrap every pipeline in one.
type transaction struct {
	count   int
	refused bool
}

func (c *conn) multi([][]byte) error {
	if c.tx != nil {
		return refusal("ERR MULTI calls can not be nested")
	}
	c.tx = &transaction{}
	c.ok()
	return nil
}

// queue keeps a request, unless it has the error err.
func (c *conn) queue(raw []byte, err error) error {
	if err == nil && !c.tx.refused {
		err = c.appendQueued(raw)
	}
	if err != nil {
		c.tx.refused, c.queued = true, nil
		return err
	}
	c.tx.count++
	c.status("QUEUED")
	return nil
}

func (c *conn) appendQueued(raw []byte) error {
	size := len(c.queued) + len(raw)
	if size > maxRequest {
		return refusal(fmt.Sprintf("ERR a transaction may have %d bytes", maxRequest))
	}
	if size > cap(c.queued) {
		size = min(max(size, 2*cap(c.queued)), maxRequest)
		if err := c.reserveMemory(size); err != nil {
			return err
		}
		c.queued = append(make([]byte, 0, size), c.queued...)
	}
	c.queued = append(c.queued, raw...)
	return nil
}

func (c *conn) exec([][]byte) error {
	tx := c.tx
	c.tx = nil
	if tx == nil {
		return refusal("ERR EXEC without MULTI")
	} else if tx.refused {
		return refusal("EXECABORT Transaction discarded because of previous errors.")
	}
	c.array(tx.count)
	for rest := c.queued; len(rest) > 0; {
		args, size, err := c.parser.next(rest, maxRequest)
		if err != nil { // each has been parsed before, so only memory can be short
			c.finishRun()
			c.fail(err)
		} else {
			c.receive(args, rest[:size])
		}
		rest = rest[size:]
	}
	c.finishRun()
	if cap(c.queued) > ownBytes/4 {
		c.dropArgs()
	}
	c.queued = nil
	return nil
}

func (c *conn) discardTransaction([][]byte) error {
	if c.tx == nil {
		return refusal("ERR DISCARD without MULTI")
	}
	c.tx, c.queued = nil, nil
	c.ok()
	return nil
}
