package layer

import (
	"bytes"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/probe"
)

const testRate = 0.01

var intKey = probe.TypeFor[uint64]()

func newTestStack(t *testing.T, r Request) *Stack {
	t.Helper()
	r.Integers, r.Rate = true, testRate
	s := new(Stack)
	expect.OK(t, s.Start(NewList(expect.Must(r.ForRate()), nil)))
	return s
}

func newSequentialKeys(first, n int) []uint64 {
	keys := make([]uint64, n)
	for i := range keys {
		keys[i] = uint64(first + i)
	}
	return keys
}

func hashKeys(s *Stack, keys []uint64) []probe.Digest {
	return s.List().Hasher.Append(nil, probe.KeysOf(intKey, keys))
}

func assertContainsAll(t *testing.T, s *Stack, keys []uint64) {
	t.Helper()
	found := make([]bool, len(keys))
	s.List().TestKeys(probe.KeysOf(intKey, keys), found)
	if lost := len(keys) - expect.CountTrue(found); lost > 0 {
		t.Errorf("%d of %d keys are lost", lost, len(keys))
	}
}

func assertRate(t *testing.T, l *List) {
	t.Helper()
	if rate := l.Stats().FalsePositiveRate; rate > testRate {
		t.Errorf("the rate is %.3g; the first layer has %.0f keys for a capacity of %d", rate, l.Layers[0].Data.Keys(), l.Layers[0].Capacity)
	}
}

var writers = map[string]func(*Stack, []uint64){
	"AddKey": func(s *Stack, keys []uint64) {
		for i := range keys {
			addKey(*s, keys[i])
		}
	},
	"ClaimKey": func(s *Stack, keys []uint64) {
		for i := range keys {
			s.ClaimKey(intKey, unsafe.Pointer(&keys[i]))
		}
	},
	"AddKeys":   func(s *Stack, keys []uint64) { s.AddKeys(probe.KeysOf(intKey, keys)) },
	"ClaimKeys": func(s *Stack, keys []uint64) { s.ClaimKeys(probe.KeysOf(intKey, keys), make([]bool, len(keys))) },
	"Add":       func(s *Stack, keys []uint64) { s.Add(hashKeys(s, keys)) },
}

// runWhileGrowthIsBlocked starts n goroutines while the stack cannot grow, as when the grower
// is paused. Once each has ended or waits to grow it, it runs meanwhile,
// which has the stack's lock, and then lets them finish.
func runWhileGrowthIsBlocked(s *Stack, n int, each func(i int), meanwhile func()) {
	var (
		wg    sync.WaitGroup
		ended atomic.Int64
	)
	s.mu.Lock()
	for i := range n {
		wg.Go(func() {
			each(i)
			ended.Add(1)
		})
	}
	for dump, waiting := make([]byte, 4096*(n+16)), 0; waiting < n; time.Sleep(time.Millisecond) {
		waiting = int(ended.Load())
		for stack := range bytes.SplitSeq(dump[:runtime.Stack(dump, true)], []byte("\n\n")) {
			if bytes.Contains(stack, []byte("[sync.Mutex.Lock")) && bytes.Contains(stack, []byte("Stack.grow(")) {
				waiting++
			}
		}
	}
	meanwhile()
	s.mu.Unlock()
	wg.Wait()
}

func TestConcurrentAdds_FullLayerKeepsRate(t *testing.T) {
	const each = 40 // more than AddIfNewBatch claims one by one
	crowd := expect.Scaled(1000)
	keys := newSequentialKeys(0, crowd*each)
	for name, add := range writers {
		for kind, request := range map[string]Request{
			"tiny":   {Capacity: 10},
			"small":  {Capacity: uint64(crowd)},
			"window": {Capacity: uint64(crowd), Window: MaxWindow},
		} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				s := newTestStack(t, request)
				runWhileGrowthIsBlocked(s, crowd, func(i int) { add(s, keys[i*each:][:each]) }, func() {})
				assertContainsAll(t, s, keys)
				assertRate(t, s.List())
			})
		}
	}
}

// Reset, Union and a window's rotation all publish a list while writers wait.
func TestConcurrentAdds_RetryInReplacedList(t *testing.T) {
	const crowd, each = 200, 40
	keys := newSequentialKeys(0, crowd*each)
	for name, add := range writers {
		for change, layers := range map[string]func(*List) []Layer{
			"Reset": func(*List) []Layer { return nil },
			"Union": func(l *List) []Layer { return slices.Clone(l.Layers) }, // the same top, which is sealed
			"rotation": func(l *List) []Layer {
				layers := slices.Clone(l.Layers)
				layers[0].Until -= l.Spec.periodMillis()
				return layers
			},
		} {
			t.Run(name+"/"+change, func(t *testing.T) {
				s := newTestStack(t, Request{Capacity: 1000, Window: MaxWindow})
				old := s.List()
				var (
					ended [crowd]atomic.Bool
					owed  []uint64
				)
				runWhileGrowthIsBlocked(s, crowd, func(i int) {
					add(s, keys[i*each:][:each])
					ended[i].Store(true)
				}, func() {
					for i := range ended {
						if part := keys[i*each:][:each]; change != "Reset" {
							owed = append(owed, part...)
						} else if !ended[i].Load() && (name == "Add" || name == "AddKey" || name == "AddKeys") {
							owed = append(owed, part[each-1])
						}
					}
					if err := s.publish(old.Spec, layers(old)); err != nil {
						t.Error(err)
					}
				})
				assertContainsAll(t, s, owed)
				assertRate(t, old)
				assertRate(t, s.List())
			})
		}
	}
}

func TestConcurrentClaims_OneWinnerPerKeyDuringGrowth(t *testing.T) {
	const crowd, each = 200, 50
	s := new(Stack)
	expect.OK(t, s.Start(NewList(expect.Must(Request{Integers: true, Capacity: 100, Rate: 1e-12}.ForRate()), nil)))
	wins := make([]atomic.Int32, crowd/4*each)
	runWhileGrowthIsBlocked(s, crowd, func(i int) {
		keys, won := newSequentialKeys(i/4*each, each), make([]bool, each)
		if i%2 == 0 {
			s.ClaimKeys(probe.KeysOf(intKey, keys), won)
		}
		for j, key := range keys {
			if won[j] || i%2 == 1 && s.ClaimKey(intKey, unsafe.Pointer(&key)) {
				wins[key].Add(1)
			}
		}
	}, func() {})
	for key := range wins {
		if n := wins[key].Load(); n != 1 {
			t.Fatalf("key %d has %d winners", key, n)
		}
	}
}

func TestConcurrentAdds_OverfillLayerThatCannotGrow(t *testing.T) {
	const crowd, each = 100, 40
	keys := newSequentialKeys(0, crowd*each)
	for name, add := range writers {
		s := newTestStack(t, Request{Capacity: 1000, Fixed: true})
		runWhileGrowthIsBlocked(s, crowd, func(i int) { add(s, keys[i*each:][:each]) }, func() {})
		if assertContainsAll(t, s, keys); !s.List().Stats().Full {
			t.Errorf("%s: the filter is not full", name)
		}
	}
}

// Concurrent single Adds count only a sample of their bits.
func TestSampledAdds_StopAtLimit(t *testing.T) {
	for round := range expect.Scaled(40) {
		s := newTestStack(t, Request{Capacity: 30_000, Seed: uint64(round)})
		first, keys := s.List(), newSequentialKeys(0, 32_000)
		first.top.Edit(func() { writers["AddKey"](s, keys[:1]) }) // which enters atomic mode
		if !first.top.table.IsEstimating() {
			t.Fatal("every Add raises the one counter")
		}
		var wg sync.WaitGroup
		for i := range 8 {
			wg.Go(func() {
				if part := keys[i*4000:][:4000]; i < round%8 {
					writers["AddKeys"](s, part)
				} else {
					writers["AddKey"](s, part)
				}
			})
		}
		wg.Wait()
		assertContainsAll(t, s, keys)
		if set := first.top.words.Count(); set < first.limitBits-first.limitBits/1024 || set > first.limitBits+8*8 || len(s.List().Layers) != 2 {
			t.Fatalf("round %d: the layer ended with %d bits, and its limit is %d", round, set, first.limitBits)
		}
	}
}
