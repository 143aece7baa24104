package bloomsync

import (
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// SizeFor returns the bytes that New takes for capacity keys at rate, without
// allocating them.
func SizeFor(capacity uint64, rate float64, opts ...FilterOption) (bytes uint64, err error) {
	spec, err := request(capacity, rate, opts).ForRate()
	if err != nil {
		return 0, err
	}
	return spec.BaseBytes(), nil
}

// RateFor returns the false positive rate that NewSized gives capacity keys in
// maxBytes, without allocating them.
func RateFor(capacity, maxBytes uint64, opts ...FilterOption) (rate float64, err error) {
	spec, err := sizedRequest(capacity, maxBytes, opts).ForBytes()
	if err != nil {
		return 0, err
	}
	return spec.Rate, nil
}

func request(capacity uint64, rate float64, opts []FilterOption) layer.Request {
	r := layer.Request{Capacity: capacity, Rate: rate, Seed: layer.DefaultSeed}
	for _, o := range opts {
		r = o.applyFilter(r)
	}
	return r
}

func sizedRequest(capacity, maxBytes uint64, opts []FilterOption) layer.Request {
	r := request(capacity, 0, opts)
	if r.MaxBytes == 0 || maxBytes < r.MaxBytes {
		r.MaxBytes = maxBytes
	}
	return r
}

// forKeys completes a request with K's kind.
func forKeys[K Key](r layer.Request) layer.Request {
	r.Integers = probe.TypeFor[K]().Integer()
	return r
}
