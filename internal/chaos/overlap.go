package main

import (
	"time"

	"github.com/bloomsync/bloomsync/internal/redistest"
)

// stageRound stages one fault or two. The second does not wait for the filter to
// recover: it strikes while the first lasts, or during the repair.
func (s *soak) stageRound(faults []fault) {
	if len(faults) == 1 {
		faults[0].stage()
		return
	}
	first, second := faults[0], faults[1]
	s.overlaps++
	// Staging a fault needs its target to answer, so only one on a worker and
	// one on a server can be in force together.
	nested := false
	if (first.target == aWorker) != (second.target == aWorker) {
		s.meanwhile = func() {
			nested = true
			s.stageSecond(second)
		}
	}
	first.stage()
	s.meanwhile = nil
	if nested {
		s.nested++
		return
	}
	s.stageSecond(second)
}

func (s *soak) stageSecond(f fault) {
	// Most repairs take milliseconds, but some wait for a poll.
	s.pause(time.Millisecond << s.rng.IntN(11))
	if f.target != aWorker {
		redistest.WaitUntil(s.t, time.Minute, s.topology.serving)
	}
	if f.target == aMasterWithReplica {
		redistest.WaitUntil(s.t, time.Minute, s.topology.ready)
	}
	f.stage()
}

// hold lets a fault last, and stages the round's second one if that is waiting.
func (s *soak) hold(most time.Duration) {
	s.pause(most)
	if stage := s.meanwhile; stage != nil {
		s.meanwhile = nil
		stage()
	}
}

// releaseUnheld is for a worker that has ended in a round in which Redis may lose
// writes. A lost key comes back only from a live replica, so the ledger keeps
// the worker's keys only as far as another holds them, or they were verified.
func (s *soak) releaseUnheld(ended *process) {
	acked := s.acknowledged()[ended.id]
	held := s.verified[ended.id]
	for _, p := range s.workers {
		if p != ended {
			held = max(held, s.request(p, message{Kind: "holds", Keys: counts{ended.id: acked}}).N)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.acked[ended.id] = held
	s.released += acked - held
}
