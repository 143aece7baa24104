package sidecar

import (
	"crypto/sha256"
	"crypto/subtle"
	"fmt"
)

// What clients send about their connection.

// redisVersion is the one whose commands these are. Clients choose by it what to send.
const redisVersion = "7.2.0"

func (s *Server) isPassword(given []byte) bool {
	a, b := sha256.Sum256(given), sha256.Sum256([]byte(s.Password)) // so that the time tells nothing, not even the length
	return subtle.ConstantTimeCompare(a[:], b[:]) == 1
}

func (c *conn) logIn(user, password []byte) error {
	if string(user) != "default" || c.Password != "" && !c.isPassword(password) {
		return refusal("WRONGPASS invalid username-password pair or user is disabled.")
	}
	c.admitted = true
	return nil
}

func (c *conn) auth(args [][]byte) error {
	if len(args) == 1 && c.Password == "" {
		return refusal("ERR AUTH <password> called without any password configured for the default user. Are you sure your configuration is correct?")
	} else if len(args) == 1 {
		args = [][]byte{[]byte("default"), args[0]}
	}
	err := c.logIn(args[0], args[1])
	if err == nil {
		c.ok()
	}
	return err
}

func (c *conn) hello(args [][]byte) error {
	version, name := 2+oneIf(c.resp3), c.name
	if len(args) > 0 {
		var isNumber bool
		if version, isNumber = parseInteger(args[0]); !isNumber {
			return refusal("ERR Protocol version is not an integer or out of range")
		} else if version != 2 && version != 3 {
			return refusal("NOPROTO unsupported protocol version")
		}
		args = args[1:]
	}
	for len(args) > 0 {
		switch {
		case is(args[0], "auth") && len(args) >= 3:
			if err := c.logIn(args[1], args[2]); err != nil {
				return err
			}
			args = args[3:]
		case is(args[0], "setname") && len(args) >= 2:
			name, args = clientName(args[1]), args[2:]
		default:
			return errSyntax
		}
	}
	if !c.admitted {
		return refusal("NOAUTH HELLO must be called with the client already authenticated, or with AUTH <user> <password>")
	}
	c.resp3, c.name = version == 3, name
	c.pairs(7)
	for _, text := range []string{"server", "bloomsync", "version", redisVersion, "proto"} {
		c.bulk(text)
	}
	c.integer(version)
	c.bulk("id")
	c.integer(c.id)
	for _, text := range []string{"mode", "standalone", "role", "master", "modules"} {
		c.bulk(text)
	}
	c.array(0)
	return nil
}

func clientName(arg []byte) string { return string(arg[:min(len(arg), 1024)]) }

func (c *conn) client(args [][]byte) error {
	switch {
	case is(args[0], "setname") && len(args) == 2:
		c.name = clientName(args[1])
		c.ok()
	case is(args[0], "setinfo") && len(args) == 3:
		c.ok()
	case is(args[0], "getname") && c.name == "":
		c.null()
	case is(args[0], "getname"):
		c.bulk(c.name)
	case is(args[0], "id"):
		c.integer(c.id)
	default:
		return refusal(fmt.Sprintf("ERR unknown subcommand '%.64s'; CLIENT has SETNAME, GETNAME, SETINFO and ID", args[0]))
	}
	return nil
}

func (c *conn) ping(args [][]byte) error {
	if len(args) == 0 {
		c.status("PONG")
	} else {
		c.writeLargeBulk(args[0])
	}
	return nil
}

func (c *conn) quit([][]byte) error {
	c.leaving = true
	c.ok()
	return nil
}

func (c *conn) selectDB(args [][]byte) error {
	if db, isNumber := parseInteger(args[0]); !isNumber {
		return errInteger
	} else if db != 0 {
		return refusal("ERR DB index is out of range")
	}
	c.ok()
	return nil
}

// listCommands has nothing to list: only Cluster clients and redis-cli's hints need it.
func (c *conn) listCommands(args [][]byte) error {
	if len(args) > 0 {
		return refusal("ERR unknown subcommand; COMMAND has none here")
	}
	c.array(0)
	return nil
}

func (c *conn) info([][]byte) error {
	c.bulk(fmt.Sprintf("# Server\r\nredis_version:%s\r\nredis_mode:standalone\r\nserver_name:bloomsync\r\n\r\n"+
		"# Clients\r\nconnected_clients:%d\r\nmaxclients:%d\r\n\r\n# Memory\r\nused_memory:%d\r\nmaxmemory:%d\r\n\r\n"+
		"# Persistence\r\nloading:0\r\n\r\n# Replication\r\nrole:master\r\n\r\n# Cluster\r\ncluster_enabled:0\r\n",
		redisVersion, c.clients.Load(), c.MaxClients, c.bytes.Load(), c.MaxMemory))
	return nil
}
