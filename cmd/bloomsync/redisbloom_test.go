//go:build unix

package main

import (
	"bytes"
	"io"
	"net"
	"testing"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// startModuleTypeProxy returns the address of a proxy through which TYPE reports every set as moduleType.
func startModuleTypeProxy(t *testing.T, server *redistest.Server, moduleType string) string {
	listener := expect.Must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = listener.Close() })
	relay := func(client net.Conn) {
		defer func() { _ = client.Close() }()
		upstream, err := net.Dial("tcp", server.Addr)
		if err != nil {
			return
		}
		go func() { _, _ = io.Copy(upstream, client); _ = upstream.Close() }()
		for buffer := make([]byte, 64<<10); err == nil; {
			var n int
			n, err = upstream.Read(buffer)
			_, _ = client.Write(bytes.ReplaceAll(buffer[:n], []byte("+set\r\n"), []byte("+"+moduleType+"\r\n")))
		}
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go relay(client)
		}
	}()
	return listener.Addr().String()
}

func TestModuleFilter_IsNeverTreatedAsMissing(t *testing.T) {
	for moduleType, cause := range map[string]string{"MBbloom--": "is a RedisBloom filter", "bloomfltr": "is a valkey-bloom filter"} {
		t.Run(moduleType, func(t *testing.T) {
			s, server := newShell(t), redistest.Start(t)
			server.Do("sadd", "users", "ann")
			url := "redis://" + startModuleTypeProxy(t, server, moduleType)
			r, filter := s.serve(url), url+"/users"
			for _, command := range []string{
				"bf.exists users ann", "bf.mexists users ann bob", "bf.add users ann", "bf.madd users ann", "bf.insert users nocreate items ann",
				"bf.reserve users 0.01 100", "bf.card users", "bf.info users", "exists users", "del users", "ttl users", "expire users 10", "persist users",
			} {
				r.wants(command, cause)
			}
			s.ok("ann", "build", "file", "-n", "100", "-r", "1e-6")
			for _, args := range [][]string{
				{"serve", filter, "-l", "127.0.0.1:0"}, {"test", filter}, {"add", filter, "-k", "ann"}, {"dedupe", filter}, {"info", filter}, {"verify", filter},
				{"copy", filter, "copy"}, {"merge", "file", filter}, {"delete", filter}, {"expire", filter, "1h"}, {"mirror", filter},
			} {
				s.fails(cause, "ann", args...)
			}
			if keys := server.Keys("*"); len(keys) != 1 {
				t.Errorf("Redis has keys %q, expected only the module's", keys)
			}

			s.ok("", "copy", "file", filter) // the migration keeps the name
			r.wants("bf.mexists users ann bob", "[true false]")
		})
	}
}

func TestServe_IgnoresOtherKeyTypesAndRefusedTypeCommand(t *testing.T) {
	s, server := newShell(t), redistest.Start(t)
	server.Do("hset", "users", "ann", "1")
	server.Do("acl", "setuser", "app", "on", ">word", "~bloomsync:*", "&bloomsync:*", "+@all", "-type")
	for _, url := range []string{"redis://" + server.Addr, "redis://app:word@" + server.Addr, "redis://" + redistest.Start(t, `rename-command TYPE ""`).Addr} {
		s.serve(url).wants("bf.exists users ann", "false", "bf.add users ann", "true", "del users", "1")
	}
}
