package seats

import (
	"sync"
	"testing"
)

func TestASeatIsTakenOnlyWhenThoseBeforeItAre(t *testing.T) {
	var r Row[int]
	use := func(s *Seat[int]) {
		s.Value++
		s.Unlock()
	}
	var wg sync.WaitGroup
	for range 100 {
		wg.Go(func() { use(r.Take()) })
		wg.Wait()
	}
	first, second := r.Take(), r.Take()
	if first == second || first.Value != 100 || second.Value != 0 {
		t.Fatalf("the seats have had %d and %d users", first.Value, second.Value)
	}
	use(first)
	use(second)
	for range 4 * Count {
		wg.Go(func() {
			for range 1000 {
				use(r.Take())
			}
		})
	}
	wg.Wait()
	sum := 0
	for uses := range r.Each() {
		sum += *uses
	}
	if want := 102 + 4*Count*1000; sum != want {
		t.Errorf("%d uses, want %d", sum, want)
	}
}
