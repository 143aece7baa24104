package sim

import (
	"bytes"
	"crypto/sha1"
	"encoding/hex"
	"fmt"
	"strconv"
	"strings"

	lua "github.com/yuin/gopher-lua"
)

// The library's scripts run on the Lua interpreter that miniredis uses, but on
// one instance of it. miniredis makes a new one for each call, which would take
// most of a schedule's time, and knows nothing of maxmemory.

type script struct {
	sha      string
	function *lua.LFunction
}

var interpreter = struct {
	*lua.LState
	compiled map[string]*script // by source
	server   *server            // that the running script calls
	wrote    bool
}{LState: lua.NewState(), compiled: map[string]*script{}}

func init() {
	interpreter.SetGlobal("redis", interpreter.SetFuncs(interpreter.NewTable(), map[string]lua.LGFunction{
		"call":  func(l *lua.LState) int { return callRedis(l, true) },
		"pcall": func(l *lua.LState) int { return callRedis(l, false) },
	}))
}

func compile(source string) *script {
	if interpreter.compiled[source] == nil {
		function, err := interpreter.LoadString(source)
		must(err)
		sum := sha1.Sum([]byte(source))
		interpreter.compiled[source] = &script{hex.EncodeToString(sum[:]), function}
	}
	return interpreter.compiled[source]
}

func (s *server) evaluate(bySHA bool, args []string) []byte {
	code := s.scripts[args[0]]
	if !bySHA {
		code = compile(args[0])
		s.scripts[code.sha] = code
	} else if code == nil {
		return []byte("-NOSCRIPT No matching script.\r\n")
	}
	keys, _ := strconv.Atoi(args[1])
	l := interpreter.LState
	for name, values := range map[string][]string{"KEYS": args[2 : 2+keys], "ARGV": args[2+keys:]} {
		table := l.CreateTable(len(values), 0)
		for _, value := range values {
			table.Append(lua.LString(value))
		}
		l.SetGlobal(name, table)
	}
	interpreter.server, interpreter.wrote = s, false
	l.Push(code.function)
	if err := l.PCall(0, 1, nil); err != nil {
		text := err.(*lua.ApiError).Object.String() //nolint:errorlint // PCall returns no other type
		if !strings.HasPrefix(text, "OOM") {
			panic("a script has failed: " + err.Error())
		}
		return []byte("-" + text + "\r\n")
	}
	defer l.Pop(1)
	return appendReply(nil, l.Get(-1))
}

func callRedis(l *lua.LState, raise bool) int {
	args := make([]string, l.GetTop())
	for i := range args {
		text, isText := l.Get(i + 1).(lua.LString)
		if !isText {
			l.RaiseError("argument %d of %s is a %s; some servers would pass a number in exponent form", i, args[0], l.Get(i+1).Type())
		}
		args[i] = string(text)
	}
	if args[0] == "TIME" {
		l.RaiseError("serverless services refuse TIME in a script")
	}
	reply := interpreter.server.execute(args, &interpreter.wrote)
	if reply[0] == '-' && raise {
		l.Error(lua.LString(bytes.TrimSpace(reply[1:])), 0)
	}
	value, _ := parseReply(l, reply)
	l.Push(value)
	return 1
}

// parseReply converts a RESP2 reply as Redis does for a script.
func parseReply(l *lua.LState, reply []byte) (value lua.LValue, rest []byte) {
	line, rest, _ := bytes.Cut(reply[1:], []byte("\r\n"))
	if kind := reply[0]; kind == '+' || kind == '-' {
		table := l.CreateTable(0, 1)
		table.RawSetString(map[byte]string{'+': "ok", '-': "err"}[kind], lua.LString(line))
		return table, rest
	}
	n, _ := strconv.Atoi(string(line))
	switch {
	case reply[0] == ':':
		return lua.LNumber(n), rest
	case n < 0:
		return lua.LFalse, rest
	case reply[0] == '$':
		return lua.LString(rest[:n]), rest[n+2:]
	}
	table := l.CreateTable(n, 0)
	for i := range n {
		value, rest = parseReply(l, rest)
		table.RawSetInt(i+1, value)
	}
	return table, rest
}

func appendReply(reply []byte, value lua.LValue) []byte {
	switch v := value.(type) {
	case lua.LString:
		return appendBulk(reply, string(v))
	case lua.LNumber:
		return fmt.Appendf(reply, ":%d\r\n", int64(v))
	case *lua.LTable:
		reply = fmt.Appendf(reply, "*%d\r\n", v.Len())
		for i := range v.Len() {
			reply = appendReply(reply, v.RawGetInt(i+1))
		}
		return reply
	}
	return append(reply, "$-1\r\n"...)
}

func appendBulk(reply []byte, text string) []byte {
	reply = strconv.AppendInt(append(reply, '$'), int64(len(text)), 10)
	return append(append(append(reply, "\r\n"...), text...), "\r\n"...)
}
