package main

import (
	"os"
	"slices"
	"testing"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// The workers are this binary.
func TestMain(m *testing.M) {
	if slices.Contains(os.Args, "-stream") {
		main()
	}
	os.Exit(m.Run())
}

func TestEveryOrderShipsOnceThoughAWorkerIsKilled(t *testing.T) {
	shipments := expect.Must(demonstrate(t.Context(), redistest.Start(t).Client()))
	if distinct := slices.Compact(slices.Sorted(slices.Values(shipments))); len(shipments) != orders || len(distinct) != orders {
		t.Errorf("%d shipments of %d orders", len(shipments), len(distinct))
	}
}
