package main

import (
	"errors"
	"log"
	"strings"
	"time"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// staysDamaged reports whether the filter is still damaged when the time for a recovery is up.
func (s *soak) staysDamaged(since time.Time) bool {
	for ; ; time.Sleep(100 * time.Millisecond) {
		if _, err := bloomsync.Inspect(ctx, s.rdb, filterName); err == nil || time.Since(since) >= recovery {
			return errors.Is(err, bloomsync.ErrCorrupt)
		}
	}
}

// replaceBeyondRepair is for the one loss that is not promised to heal: Redis evicts the log or a
// shard before any live replica has read all of it. Every worker must then report the damage, and
// a Replace must end it. The ledger cannot see what a replica has read, so it holds the
// library to how seldom that can happen.
func (s *soak) replaceBeyondRepair() {
	if s.beyondRepair++; s.beyondRepair > 1+*faults/100 {
		s.t.Fatalf("the filter has stayed damaged %d times", s.beyondRepair)
	}
	for _, p := range s.workers {
		if !s.hasOpened(p) {
			continue
		}
		text := s.ask(p, nil)
		if !strings.Contains(text, bloomsync.ErrCorrupt.Error()) {
			s.t.Fatalf("the filter stays damaged, and worker %d does not say so: %s", p.id, text)
		}
		if *verbose {
			log.Print(text)
		}
	}
	if *verbose {
		log.Print(s.rdb.HGetAll(ctx, metaKey).Val())
	}
	f, err := bloomsync.New[uint64](2000, rate)
	s.check(err)
	s.mu.Lock()
	rows := s.rows()
	s.mu.Unlock()
	f.AddBatch(rows.keys())
	redistest.WaitUntil(s.t, recovery, func() error { return bloomsync.Replace(ctx, s.rdb, filterName, f) })
}

// hasOpened is false of a worker that has started since the damage, and so cannot answer.
func (s *soak) hasOpened(p *process) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.intended[p.id] > 0
}
