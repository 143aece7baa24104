package sidecar

import (
	"bytes"
	"errors"
	"fmt"
	"math"
)

type command struct {
	name        string
	least, most int // arguments, without the name
	writes      bool
	// do writes one reply, or returns an error and writes none.
	do func(c *conn, args [][]byte) error
}

const many = math.MaxInt

var commands = map[string]*command{}

func init() {
	for _, c := range []command{
		{"bf.exists", 2, 2, false, nil}, // see run
		{"bf.add", 2, 2, true, nil},
		{"bf.mexists", 2, many, false, (*conn).existsMany},
		{"bf.madd", 2, many, true, (*conn).addMany},
		{"bf.insert", 3, many, true, (*conn).insert},
		{"bf.reserve", 3, 6, true, (*conn).reserve},
		{"bf.info", 1, 2, false, (*conn).describe},
		{"bf.card", 1, 1, false, (*conn).cardinality},

		{"exists", 1, many, false, (*conn).countExisting},
		{"del", 1, many, true, (*conn).deleteAll},
		{"unlink", 1, many, true, (*conn).deleteAll},
		{"expire", 2, many, true, (*conn).expireSeconds},
		{"pexpire", 2, many, true, (*conn).expireMilliseconds},
		{"persist", 1, 1, true, (*conn).persist},
		{"ttl", 1, 1, false, (*conn).timeToLive},

		{"hello", 0, many, false, (*conn).hello},
		{"auth", 1, 2, false, (*conn).auth},
		{"quit", 0, many, false, (*conn).quit},
		{"ping", 0, 1, false, (*conn).ping},
		{"echo", 1, 1, false, (*conn).ping},
		{"select", 1, 1, false, (*conn).selectDB},
		{"client", 1, many, false, (*conn).client},
		{"command", 0, many, false, (*conn).listCommands},
		{"info", 0, many, false, (*conn).info},
		{"multi", 0, 0, false, (*conn).multi},
		{"exec", 0, 0, false, (*conn).exec},
		{"discard", 0, 0, false, (*conn).discardTransaction},
	} {
		commands[c.name] = &c
	}
}

func is(arg []byte, word string) bool { return bytes.EqualFold(arg, []byte(word)) }

func lookUp(name []byte) *command {
	var lower [16]byte
	if len(name) > len(lower) {
		return nil
	}
	for i, letter := range name {
		if lower[i] = letter; letter-'A' <= 'Z'-'A' {
			lower[i] += 'a' - 'A'
		}
	}
	return commands[string(lower[:len(name)])]
}

func (cmd *command) arityError() error {
	return refusal(fmt.Sprintf("ERR wrong number of arguments for '%s' command", cmd.name))
}

func (c *conn) check(cmd *command, args [][]byte) error {
	switch {
	case cmd == nil:
		// A web page can make a browser send a POST here, with commands as its body.
		c.leaving = is(args[0], "post") || is(args[0], "host:")
		// Not the arguments, which can be a password.
		return refusal(fmt.Sprintf("ERR unknown command '%.64s'; bloomsync serves only Bloom filters", args[0]))
	case len(args)-1 < cmd.least || len(args)-1 > cmd.most:
		return cmd.arityError()
	case !c.admitted && cmd.name != "auth" && cmd.name != "hello" && cmd.name != "quit":
		return refusal("NOAUTH Authentication required.")
	case cmd.writes && c.ReadOnly:
		return refusal("ERR this server was started with --read-only")
	}
	return nil
}

// receive handles one request, of which raw is the bytes.
func (c *conn) receive(args [][]byte, raw []byte) {
	cmd := lookUp(args[0])
	err := c.check(cmd, args)
	switch {
	case c.tx != nil && (err != nil || cmd.name != "exec" && cmd.name != "discard" && cmd.name != "multi" && cmd.name != "quit"):
		err = c.queue(raw, err)
	case err == nil && cmd.do == nil:
		c.joinRun(cmd, args[1], args[2])
	case err == nil:
		c.finishRun()
		c.commands.Add(1)
		if err = cmd.do(c, args[1:]); errors.Is(err, errArity) {
			err = cmd.arityError()
		}
	}
	if err != nil {
		c.finishRun()
		c.fail(err)
	}
	c.flushIfFull()
}

// run is pipelined BF.ADDs or BF.EXISTS for one filter. They make one batch, and so share a round trip.
type run struct {
	command *command
	name    []byte
	items   [][]byte
}

// maxRunItems keeps a large transaction's run from taking much of the memory budget.
const maxRunItems = 64 << 10

func (c *conn) joinRun(cmd *command, name, item []byte) {
	if c.run.command != cmd || !bytes.Equal(c.run.name, name) {
		c.finishRun()
	}
	if count := len(c.run.items); count == cap(c.run.items) {
		if count < maxRunItems && c.reserveMemory(2*count*bytesPerArg) == nil {
			c.run.items = append(make([][]byte, 0, 2*count), c.run.items...)
		} else {
			c.finishRun()
		}
	}
	c.run = run{cmd, name, append(c.run.items, item)}
}

func (c *conn) finishRun() {
	r := c.run
	if len(r.items) == 0 {
		return
	}
	c.commands.Add(int64(len(r.items)))
	c.answerEach(r)
	clear(r.items)
	c.run = run{items: r.items[:0]}
}

func (c *conn) answerEach(r run) {
	var o outcome
	if r.command.writes {
		o = c.add(r.name, r.items, &c.Default)
	} else {
		o = c.test(r.name, r.items)
	}
	if len(r.items) == 1 || !errors.Is(o.err, ErrItem) && !errors.Is(o.err, errFull) {
		c.report(o)
		return
	}
	// These errors are one item's, and must not fail the commands beside it.
	c.booleans(o.answers[:o.settled]...)
	for i := o.settled; i < len(r.items); i++ {
		c.answerEach(run{r.command, r.name, r.items[i : i+1]})
	}
}
