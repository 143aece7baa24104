// Command worker serves a Peer on its standard input and output.
package main

import (
	"io"
	"log"
	"net/rpc"
	"os"

	"github.com/bloomsync/bloomsync/internal/compat/testdata/peer"
)

func main() {
	if err := rpc.Register(new(peer.Peer)); err != nil {
		log.Fatal(err)
	}
	rpc.ServeConn(struct {
		io.Reader
		io.WriteCloser
	}{os.Stdin, os.Stdout})
}
