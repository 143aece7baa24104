package layer

import (
	"runtime"
	"testing"
	"time"
	"weak"
)

func TestWindow_UnreferencedStackIsCollected(t *testing.T) {
	state := weak.Make(newTestStack(t, Request{Capacity: 1000, Window: time.Hour}).state)
	if runtime.GC(); state.Value() != nil {
		t.Error("its timer keeps the stack alive")
	}
}
