package main

import (
	"fmt"
	"math"
	"time"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

const (
	// A sample fails at five standard deviations above the limit. At the rate
	// asked that is 16% for a local sample and 91% for a remote one.
	deviations   = 5
	localSample  = 1_000_000
	remoteSample = 30_000
	// Workers' IDs stay below firstSample, so no key of a sample is ever added.
	firstSample = 1 << 30
)

// rates is what has been measured under one limit.
type rates struct {
	rounds int
	worst  float64 // of the local samples
}

// falsePositives tests the first n keys of a sample.
func falsePositives(sample, n uint64, test func(keys []uint64, found []bool) error) (count uint64, err error) {
	found := make([]bool, 10_000)
	for first := uint64(0); first < n && err == nil; first += uint64(len(found)) {
		err = test(keysOf(sample, first, first+uint64(len(found))), found)
		for _, positive := range found {
			if positive {
				count++
			}
		}
	}
	return count, err
}

// rateFactor is how many times the rate asked is allowed: 2 from a loss of
// writes until a rebuild that began after its repair has finished.
func (s *soak) rateFactor() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lastLossy >= s.lastRebuilt {
		return 2
	}
	return 1
}

// checkRate measures the stored filter, every replica and Remote. It repeats a
// measurement only after an error, never for being too high.
func (s *soak) checkRate(factor int) {
	var stored *bloomsync.Filter[uint64]
	redistest.WaitUntil(s.t, recovery, func() (err error) {
		stored, err = bloomsync.Load[uint64](ctx, s.rdb, filterName)
		return err
	})
	s.samples++
	sample, record := firstSample+s.samples, &s.rates[factor-1]
	record.rounds++
	measure := func(what string, n uint64, count func() (uint64, error)) {
		var found uint64
		redistest.WaitUntil(s.t, recovery, func() (err error) {
			found, err = count()
			return err
		})
		measured, mean := float64(found)/float64(n), float64(factor)*rate*float64(n)
		if float64(found) > mean+deviations*math.Sqrt(mean) {
			s.t.Fatalf("%s finds %d of %d keys never added: %.2f× the rate asked, and %d× is allowed; stored: %+v", what, found, n, measured/rate, factor, stored.Stats())
		}
		if n == localSample {
			record.worst = max(record.worst, measured)
		}
	}
	measure("the stored filter", localSample, func() (uint64, error) {
		return falsePositives(sample, localSample, func(keys []uint64, found []bool) error {
			stored.TestBatch(keys, found)
			return nil
		})
	})
	for _, p := range s.workers {
		measure(fmt.Sprint("worker ", p.id), localSample, func() (uint64, error) {
			reply := s.request(p, message{Kind: "measure", N: sample})
			if reply.Text != "" {
				return 0, fmt.Errorf("worker %d: %s", p.id, reply.Text)
			}
			return reply.N, nil
		})
	}
	if *mirror {
		measure("Remote", remoteSample, func() (uint64, error) {
			remote, err := bloomsync.OpenRemote[uint64](ctx, s.rdb, filterName)
			if err != nil {
				return 0, err
			}
			return falsePositives(sample, remoteSample, func(keys []uint64, found []bool) error { return remote.TestBatch(ctx, keys, found) })
		})
	}
}

// finish checks that a rebuild in peace brings back the rate asked.
func (s *soak) finish() {
	s.mu.Lock()
	s.round++
	s.mu.Unlock()
	// The lease of an earlier rebuild may have to run out first.
	redistest.WaitUntil(s.t, 2*recovery, func() error {
		s.mu.Lock()
		round, done, failure := s.round, s.lastRebuilt == s.round, s.rebuildErr
		s.mu.Unlock()
		if done {
			return nil
		}
		// A small capacity fills the layers: a nearly empty filter would pass any limit.
		s.workers[0].send(message{Kind: "rebuild", Round: round, N: 5000})
		time.Sleep(time.Second)
		return fmt.Errorf("no rebuild succeeds after the last fault: %s", failure)
	})
	s.verify(time.Now())
}
