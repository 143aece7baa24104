package layer

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/probe"
)

var integerKey = probe.TypeFor[uint64]()

func newIntegerStack(t *testing.T, r Request) Stack {
	t.Helper()
	r.Integers = true
	var s Stack
	expect.OK(t, s.Start(NewList(expect.Must(r.ForRate()), nil)))
	return s
}

func containsKey(s Stack, key uint64) bool {
	return probe.TestInteger(s.Current.Load(), key)
}

var singleKeyWriters = map[string]func(Stack, uint64){
	"AddKey":    func(s Stack, key uint64) { addKey(s, key) },
	"ClaimKey":  func(s Stack, key uint64) { s.ClaimKey(integerKey, unsafe.Pointer(&key)) },
	"AddKeys":   func(s Stack, key uint64) { s.AddKeys(probe.KeysOf(integerKey, []uint64{key})) },
	"ClaimKeys": func(s Stack, key uint64) { s.ClaimKeys(probe.KeysOf(integerKey, []uint64{key}), make([]bool, 1)) },
}

// A mutex in starvation mode yields to the next waiter inside Unlock. With one
// thread, each waiter then writes its key before any of them returns from Unlock.
func TestClaimKey_MutexHandoffKeepsFalsePositiveRate(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	const capacity, waiterCount = 1000, 250
	for _, name := range []string{"ClaimKey", "ClaimKeys"} {
		s := newIntegerStack(t, Request{Capacity: capacity, Rate: 0.01})
		first := s.List()
		for key := range uint64(capacity) {
			singleKeyWriters["AddKey"](s, key)
		}
		stripe := &s.loadStripes()[0]
		stripe.Lock()
		var waiters sync.WaitGroup
		for key, started := uint64(capacity), 0; started < waiterCount; key++ {
			if first.Hasher.HashInteger(key).Lo%uint64(len(claimLocks{})) == 0 && !containsKey(s, key) {
				waiters.Go(func() { singleKeyWriters[name](s, key) })
				started++
			}
		}
		// A waiter that wakes after 1 ms and finds the mutex locked starts starvation mode.
		time.Sleep(20 * time.Millisecond)
		stripe.Unlock()
		stripe.Lock()
		time.Sleep(5 * time.Millisecond)
		stripe.Unlock()
		waiters.Wait()
		if setBits, limit := first.top.words.Count(), first.limitBits+int64(first.top.geometry.KeyBits()); setBits > limit {
			t.Errorf("%s: first layer has %d set bits, expected at most %d; rate=%.3g", name, setBits, limit, s.List().Stats().FalsePositiveRate)
		}
	}
}

// Each key starts in the receiver only, so its bits are already set when the racing write arrives.
func TestIntersect_KeepsKeyAddedToBothFilters(t *testing.T) {
	for name, write := range singleKeyWriters {
		receiver, other := newIntegerStack(t, Request{Capacity: 10, Rate: 0.01}), newIntegerStack(t, Request{Capacity: 10, Rate: 0.01})
		var (
			rounds    atomic.Int64
			stopped   atomic.Bool
			intersect sync.WaitGroup
		)
		intersect.Go(func() {
			for ; !stopped.Load(); rounds.Add(1) {
				if err := receiver.Intersect(other); err != nil {
					t.Error(err)
				}
			}
		})
		for key := uint64(0); (key < 20_000 || rounds.Load() < 20_000) && !t.Failed(); key++ {
			other.List().top.Edit(other.List().top.words.Clear)
			receiver.List().Top().Data.Edit(receiver.List().Top().Data.words.Clear)
			write(receiver, key)
			write(other, key)
			write(receiver, key)
			for range 20 {
				if !containsKey(receiver, key) {
					t.Errorf("%s: key %d is absent after it was added to both filters", name, key)
					break
				}
			}
		}
		stopped.Store(true)
		intersect.Wait()
	}
}

func TestIntersect_ReadsOtherAfterBlockingWrites(t *testing.T) {
	receiver, other := newIntegerStack(t, Request{Capacity: 10, Rate: 0.01}), newIntegerStack(t, Request{Capacity: 10, Rate: 0.01})
	var intersect sync.WaitGroup
	receiver.mu.Lock()
	intersect.Go(func() { _ = receiver.Intersect(other) }) // it fails if other has grown by then
	time.Sleep(5 * time.Millisecond)
	const lastKey = 1000
	for key := range uint64(lastKey + 1) {
		singleKeyWriters["AddKey"](other, key)
	}
	singleKeyWriters["AddKey"](receiver, lastKey)
	receiver.mu.Unlock()
	if intersect.Wait(); !containsKey(receiver, lastKey) {
		t.Error("a key in the other filter's new layer was removed")
	}
}

func TestWithWritesBlocked_WritersWaitEvenIfKeyIsPresent(t *testing.T) {
	const key = 1
	for name, write := range singleKeyWriters {
		s := newIntegerStack(t, Request{Capacity: 10, Rate: 0.01})
		write(s, key)
		l := s.list()
		s.latest.Store(&l.withWritesBlocked().View)
		runWhileGrowthIsBlocked(&s, 1, func(int) { write(s, key) }, func() {
			if !containsKey(s, key) {
				t.Errorf("%s: the blocked list lacks the key", name)
			}
			l.top.Edit(l.top.words.Clear)
			s.store(l)
		})
		if !containsKey(s, key) {
			t.Errorf("%s: the write returned before the bits were cleared", name)
		}
	}
}

// Stopping the timer stands for a process that is paused, and then runs the caller first.
func TestSnapshot_LateRotationKeepsNewKey(t *testing.T) {
	const key, window = 1, time.Second
	request := Request{Capacity: 1000, Rate: 1e-9, Window: window}
	for _, pause := range []time.Duration{window / 2, window, 3 * window / 2, 10 * window} {
		synctest.Test(t, func(t *testing.T) {
			late := newIntegerStack(t, request)
			late.timer.Stop()
			time.Sleep(pause)
			singleKeyWriters["AddKey"](late, key)
			var clone Stack
			expect.OK(t, clone.Start(expect.Must(late.Snapshot().Clone())))
			union := newIntegerStack(t, request)
			expect.OK(t, union.Union(late.Snapshot()))
			expect.OK(t, late.Union(newIntegerStack(t, request).Snapshot()))
			time.Sleep(window)
			synctest.Wait()
			for name, s := range map[string]Stack{"clone": clone, "union": union, "receiver": late} {
				if !containsKey(s, key) {
					t.Errorf("pause=%v: the %s lacks the key at the end of its window", pause, name)
				}
			}
		})
	}
}

func TestPublish_SlowRotationKeepsKeyAddedMeanwhile(t *testing.T) {
	const key, window = 1, time.Second
	t.Cleanup(func() { allocateLayer = New })
	for _, delay := range []time.Duration{window / 10, window, 10 * window} {
		synctest.Test(t, func(t *testing.T) {
			s := newIntegerStack(t, Request{Capacity: 1000, Rate: 1e-9, Window: window})
			added := make(chan struct{})
			s.mu.Lock() // the rotation reads allocateLayer under it
			allocateLayer = func(shape Shape) (Layer, error) {
				allocateLayer = New
				time.Sleep(delay)
				singleKeyWriters["AddKey"](s, key)
				close(added)
				return New(shape)
			}
			s.mu.Unlock()
			<-added
			time.Sleep(window)
			synctest.Wait()
			if !containsKey(s, key) {
				t.Errorf("delay=%v: the key expired before the end of its window", delay)
			}
			time.Sleep(window*3/10 + 5*time.Millisecond)
			synctest.Wait()
			if containsKey(s, key) {
				t.Errorf("delay=%v: the key has outlived 1.3 windows", delay)
			}
		})
	}
}

func TestUnion_ConcurrentAddsDoNotOverfillTargetLayer(t *testing.T) {
	const capacity = 200_000
	for range 5 {
		receiver, other := newIntegerStack(t, Request{Capacity: capacity, Rate: 0.01}), newIntegerStack(t, Request{Capacity: capacity, Rate: 0.01})
		other.AddKeys(probe.KeysOf(integerKey, newSequentialKeys(0, capacity*9/10)))
		keys := newSequentialKeys(capacity, capacity)
		var writers sync.WaitGroup
		writers.Go(func() { receiver.AddKeys(probe.KeysOf(integerKey, keys)) })
		expect.OK(t, receiver.Union(other.Snapshot()))
		writers.Wait()
		for _, l := range receiver.List().Layers {
			if keys := l.Data.Keys(); keys > 1.01*l.Limit() {
				t.Errorf("a layer has %.0f keys, expected at most %.0f", keys, l.Limit())
			}
		}
	}
}

// addKey is Filter.Add.
func addKey(s Stack, key uint64) {
	l := s.ListForWrite()
	if count := probe.AddInteger(&l.View, key); !s.IsWriteComplete(l, count) {
		s.FinishAdd(l, l.Hasher.HashInteger(key), count)
	}
}
