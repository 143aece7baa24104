package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/bloomsync/bloomsync/internal/expect"
)

// encodeTestACL converts entries such as "u:1234:6", with an empty ID for the owner, to the kernel's format.
func encodeTestACL(text string) string {
	value := binary.LittleEndian.AppendUint32(nil, 2)
	for entry := range strings.FieldsSeq(text) {
		fields, id := strings.Split(entry, ":"), ^uint32(0)
		tag := map[string]uint16{"u": 1, "g": 4, "m": 16, "o": 32}[fields[0]]
		if _, err := fmt.Sscan(fields[1], &id); err == nil {
			tag *= 2
		}
		value = binary.LittleEndian.AppendUint16(value, tag)
		value = binary.LittleEndian.AppendUint16(value, uint16(fields[2][0]-'0'))
		value = binary.LittleEndian.AppendUint32(value, id)
	}
	return string(value)
}

func (s *shell) setAttribute(name, attribute, value string) {
	err := unix.Setxattr(filepath.Join(s.dir, name), attribute, []byte(value), 0)
	if errors.Is(err, unix.ENOTSUP) {
		s.t.Skipf("the file system does not support %s", attribute)
	}
	expect.OK(s.t, err)
}

func (s *shell) assertAttribute(name, attribute, expected string) {
	s.t.Helper()
	value := make([]byte, 1024)
	n, _ := unix.Getxattr(filepath.Join(s.dir, name), attribute, value)
	if actual := string(value[:max(0, n)]); actual != expected {
		s.t.Errorf("%s of %s: %x, expected %x", attribute, name, actual, expected)
	}
}

func TestFileRewrite_KeepsACLAndAttributes(t *testing.T) {
	s, acl := newShell(t), encodeTestACL("u::6 u:1234:6 g::4 m::6 o::0")
	s.ok("a", "build", "f.bloom", "-n", "100")
	s.ok("a", "build", "source", "-n", "100")
	for _, command := range []string{"add f.bloom", "dedupe f.bloom -r 1%", "build -f f.bloom -n 100", "copy -f source f.bloom", "merge source f.bloom", "serve"} {
		s.setAttribute("f.bloom", "system.posix_acl_access", acl)
		s.setAttribute("f.bloom", "user.origin", "export")
		if command == "serve" {
			s.serve(".").wants("bf.add f new", "true")
		} else {
			s.ok("b", strings.Fields(command)...)
		}
		s.assertAttribute("f.bloom", "system.posix_acl_access", acl)
		s.assertAttribute("f.bloom", "user.origin", "export")
	}
}

func TestFileRewrite_DoesNotInheritDefaultACL(t *testing.T) {
	s := newShell(t)
	s.ok("a", "build", "f")
	s.setAttribute(".", "system.posix_acl_default", encodeTestACL("u::6 u:1234:6 g::4 m::6 o::0"))
	s.ok("b", "add", "f")
	s.assertAttribute("f", "system.posix_acl_access", "")
}

func TestFileRewrite_ByAnotherUserKeepsAccessOfOwnerAndGroup(t *testing.T) {
	s := newShell(t)
	s.ok("a", "build", "f", "-n", "100")
	if os.Chown(filepath.Join(s.dir, "f"), 1000, 2000) != nil {
		t.Skip("requires root")
	}
	expect.OK(t, errors.Join(os.Chmod(s.dir, 0o777), os.Chmod(filepath.Dir(s.dir), 0o755), os.Chmod(filepath.Dir(program), 0o755)))
	s.setAttribute("f", "system.posix_acl_access", encodeTestACL("u::6 u:1234:6 g::4 m::6 o::0"))
	add := s.command("add", "f", "-k", "b")
	add.SysProcAttr.Credential = &syscall.Credential{Uid: 1234, Gid: 3000}
	if out, err := add.CombinedOutput(); errors.Is(err, os.ErrPermission) {
		t.Skipf("another user cannot reach the temporary directory: %v", err)
	} else if err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	s.assertAttribute("f", "system.posix_acl_access", encodeTestACL("u::6 u:1000:6 u:1234:6 g::0 g:2000:4 m::6 o::0"))
}
