package deadline

import (
	"testing"
	"time"
)

func TestHasPassed_AgreesWithClock(t *testing.T) {
	var d Deadline
	if d.HasPassed() {
		t.Fatal("the zero Deadline has passed")
	}
	for _, timeout := range []time.Duration{0, time.Millisecond, 3 * margin} {
		at := time.Now().Add(timeout)
		d.Extend(at)
		for hasPassed := false; !hasPassed; {
			wasDue := !time.Now().Before(at)
			hasPassed = d.HasPassed()
			if isDue := !time.Now().Before(at); wasDue && !hasPassed || hasPassed && !isDue {
				t.Fatalf("timeout %v: HasPassed() = %v, %v after the deadline", timeout, hasPassed, time.Since(at))
			}
		}
	}
}
