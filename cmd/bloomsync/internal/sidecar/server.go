package sidecar

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tidwall/redcon"
)

// Config describes a [Server].
type Config struct {
	Store Store
	// Required names the filters that must exist. A lookup in a missing one is an error, not a "no", and an add does not create it.
	Required []string
	// Default is for a filter that an add creates.
	Default  Spec
	ReadOnly bool
	// Password is empty for none.
	Password string
	// Redact takes passwords out of an error's text.
	Redact func(string) string

	MaxClients, MaxFilters int
	MaxMemory              uint64 // of the open filters
}

// Server answers clients.
type Server struct {
	catalog
	budget *memoryBudget

	clients, lastID              atomic.Int64
	commands, errors, turnedAway atomic.Int64
}

// New opens the required filters.
func New(ctx context.Context, config Config) (*Server, error) {
	s := &Server{Config: config, entries: map[string]*entry{}, budget: newMemoryBudget()}
	s.loadContext, s.cancelLoads = context.WithCancel(context.WithoutCancel(ctx))
	for _, name := range config.Required {
		if _, err := s.open(ctx, []byte(name)); err != nil {
			return nil, errors.Join(err, s.close(context.WithoutCancel(ctx)))
		}
	}
	return s, nil
}

// lastCalls is how long commands in progress may take once the server is told to stop.
const lastCalls = 5 * time.Second

// Serve answers until ctx ends. It then finishes the commands that it has read, and closes listener and the filters.
func (s *Server) Serve(ctx context.Context, listener net.Listener) error {
	work, abandon := context.WithCancel(context.WithoutCancel(ctx))
	defer abandon()
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	var connections sync.WaitGroup
	for ctx.Err() == nil {
		switch client, err := listener.Accept(); {
		case errors.Is(err, net.ErrClosed) && ctx.Err() == nil:
			return err
		case err != nil: // out of descriptors, until a client leaves
			time.Sleep(10 * time.Millisecond)
		case s.clients.Load() >= int64(s.MaxClients):
			s.turnedAway.Add(1)
			go hangUp(client, redcon.AppendError(nil, "ERR max number of clients reached")) // clients know these very words
		default:
			s.clients.Add(1)
			connections.Go(func() {
				defer s.clients.Add(-1)
				newConn(work, s, client).serve(ctx)
			})
		}
	}
	defer time.AfterFunc(lastCalls, abandon).Stop()
	connections.Wait()
	if err := s.close(context.WithoutCancel(ctx)); err != nil {
		return fmt.Errorf("every add that was answered is stored, but: %w", err)
	}
	return nil
}
