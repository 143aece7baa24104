package main

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	aclAttribute = "system.posix_acl_access"
	// maxAttributeBytes is XATTR_SIZE_MAX and XATTR_LIST_MAX.
	maxAttributeBytes = 64 << 10
)

// copyAttributes copies the extended attributes of oldPath, which include its ACL, and sets mode where no ACL does.
func copyAttributes(file *os.File, oldPath string, old os.FileInfo, mode os.FileMode) error {
	descriptor, buffer := int(file.Fd()), make([]byte, maxAttributeBytes)
	size, err := unix.Listxattr(oldPath, buffer)
	if err != nil && !errors.Is(err, unix.ENOTSUP) {
		return err
	}
	names := strings.Split(string(buffer[:max(0, size)]), "\x00")
	if !slices.Contains(names, aclAttribute) {
		if _, err := unix.Fgetxattr(descriptor, aclAttribute, nil); err == nil { // inherited from the directory
			if err := unix.Fremovexattr(descriptor, aclAttribute); err != nil {
				return err
			}
		}
		if err := file.Chmod(mode); err != nil {
			return err
		}
	}
	info, err := file.Stat()
	if err != nil {
		return err
	}
	for _, name := range names {
		if name == "" || name == "security.ima" || name == "security.evm" { // those two are checksums of the old file
			continue
		}
		size, err := unix.Getxattr(oldPath, name, buffer)
		value := buffer[:max(0, size)]
		if err == nil && name == aclAttribute {
			value, err = convertACL(value, old.Sys().(*syscall.Stat_t), info.Sys().(*syscall.Stat_t))
		}
		if err == nil {
			err = unix.Fsetxattr(descriptor, name, value, 0)
		}
		// ACLs are in the namespace "system". Attributes in the others can need privileges.
		if err != nil && strings.HasPrefix(name, "system.") {
			return fmt.Errorf("attribute %s: %w", name, err)
		}
	}
	return nil
}

// aclEntry is posix_acl_xattr_entry, which follows a version of 4 bytes.
type aclEntry struct {
	Tag, Permissions uint16
	ID               uint32
}

const (
	aclOwner uint16 = 1 << iota
	aclUser
	aclOwningGroup
	aclGroup
	aclMask
	aclOther

	aclVersionBytes, aclEntryBytes = 4, 8
	aclNoID                        = math.MaxUint32
)

// convertACL adapts an ACL to a file whose owner or group could not be kept: the old ones become named entries.
func convertACL(value []byte, old, current *syscall.Stat_t) ([]byte, error) {
	if old.Uid == current.Uid && old.Gid == current.Gid || len(value) < aclVersionBytes {
		return value, nil
	}
	entries := make([]aclEntry, (len(value)-aclVersionBytes)/aclEntryBytes)
	if _, err := binary.Decode(value[aclVersionBytes:], binary.LittleEndian, entries); err != nil {
		return nil, err
	}
	findEntry := func(tag uint16, id uint32) *aclEntry {
		index := slices.IndexFunc(entries, func(e aclEntry) bool { return e.Tag == tag && e.ID == id })
		if index < 0 {
			index, entries = len(entries), append(entries, aclEntry{tag, 0, id})
		}
		return &entries[index]
	}
	// The mask may have to widen for the old owner, so it is applied to each entry first.
	mask := findEntry(aclMask, aclNoID).Permissions
	for i := range entries {
		if entries[i].Tag&(aclUser|aclOwningGroup|aclGroup) != 0 {
			entries[i].Permissions &= mask
		}
	}
	if old.Uid != current.Uid {
		ownerPermissions := findEntry(aclOwner, aclNoID).Permissions
		findEntry(aclUser, old.Uid).Permissions = ownerPermissions
		findEntry(aclMask, aclNoID).Permissions |= ownerPermissions
	}
	if old.Gid != current.Gid {
		groupPermissions, otherPermissions := findEntry(aclOwningGroup, aclNoID).Permissions, findEntry(aclOther, aclNoID).Permissions
		findEntry(aclGroup, old.Gid).Permissions |= groupPermissions
		findEntry(aclOwningGroup, aclNoID).Permissions = groupPermissions & otherPermissions
	}
	slices.SortFunc(entries, func(a, b aclEntry) int { return cmp.Or(cmp.Compare(a.Tag, b.Tag), cmp.Compare(a.ID, b.ID)) })
	return binary.Append(value[:aclVersionBytes], binary.LittleEndian, entries)
}
