package main

import (
	"testing"

	"github.com/bloomsync/bloomsync/internal/redistest"
)

func TestEveryPageIsFetchedOnce(t *testing.T) {
	links, fetches, err := run(t.Context(), redistest.Start(t).Addr)
	if err != nil || fetches != pages || links != 5*pages+1 {
		t.Errorf("%d links, %d fetches, %v", links, fetches, err)
	}
}
