package sim

import (
	"math/rand/v2"
	"sync"

	"github.com/bloomsync/bloomsync/internal/protocol"
	"github.com/bloomsync/bloomsync/internal/store"
)

var largeLayer = protocol.LargeLayer

// reloadInPlace has the library treat a schedule's small layers as it does large ones.
func reloadInPlace(inPlace bool) {
	if protocol.LargeLayer = largeLayer; inPlace {
		protocol.LargeLayer = 0
	}
}

// seedIDs makes the library's random IDs those of the seed, since it sweeps layers in their order.
func seedIDs(seed uint64) {
	ids, mu := rand.NewPCG(seed, 3), sync.Mutex{}
	store.Random = func() uint64 {
		mu.Lock()
		defer mu.Unlock()
		return ids.Uint64()
	}
}
