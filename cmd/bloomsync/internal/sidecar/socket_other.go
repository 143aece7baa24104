//go:build !linux

package sidecar

import "net"

// hasPeerClosed cannot tell without a read here, so a disconnect costs one timeout.
func hasPeerClosed(net.Conn) bool { return false }
