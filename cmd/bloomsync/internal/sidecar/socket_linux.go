package sidecar

import (
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// hasPeerClosed reports an EOF or a reset, even behind requests that are not yet read.
func hasPeerClosed(socket net.Conn) (isClosed bool) {
	withDescriptor, ok := socket.(syscall.Conn)
	if !ok {
		return false
	}
	raw, err := withDescriptor.SyscallConn()
	if err == nil {
		err = raw.Control(func(descriptor uintptr) {
			readyCount, _ := unix.Poll([]unix.PollFd{{Fd: int32(descriptor), Events: unix.POLLRDHUP}}, 0)
			isClosed = readyCount > 0
		})
	}
	return isClosed || err != nil
}
