package redistest

import (
	"bytes"
	"context"
	"net"
)

// BreakingDialer returns a dialer whose connections are closed in place of
// sending a request that breaks picks. Unlike Intercept it acts below go-redis's retries.
func BreakingDialer(breaks func(request []byte) bool) func(ctx context.Context, network, addr string) (net.Conn, error) {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return breakingConn{conn.(*net.TCPConn), breaks}, nil
	}
}

type breakingConn struct {
	*net.TCPConn
	breaks func([]byte) bool
}

func (c breakingConn) Write(request []byte) (int, error) {
	if c.breaks(request) {
		return len(request), c.CloseWrite() // the server hangs up in turn
	}
	return c.TCPConn.Write(request)
}

// Holds reports whether a request has the command or argument word.
func Holds(request []byte, word string) bool {
	return bytes.Contains(request, []byte("\r\n"+word+"\r\n"))
}
