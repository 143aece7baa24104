package store

import (
	"testing"
	"time"
)

func TestTripsSuitTheLink(t *testing.T) {
	for _, link := range []struct {
		latency     time.Duration
		rate        float64
		least, most int
	}{
		{time.Millisecond, 1e9, largestTrip, largestTrip},
		{300 * time.Millisecond, 1e8, largestTrip, largestTrip},
		{time.Millisecond, 250e3, 50e3, 250e3},
		{time.Millisecond, 20e3, smallestTrip, 20e3},
	} {
		p := pace{bytes: firstTrip}
		for range 10 {
			p.adjust(p.bytes, link.latency+time.Duration(float64(p.bytes)/link.rate*1e9))
		}
		if p.bytes < link.least || p.bytes > link.most {
			t.Errorf("%+v gets trips of %d bytes", link, p.bytes)
		}
	}
}
