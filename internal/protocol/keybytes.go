package protocol

import (
	"encoding/binary"
	"slices"
	"unsafe"

	"github.com/bloomsync/bloomsync/internal/probe"
)

// keyBytes keeps queued keys as they were given. A digest is good for one seed
// and width only, and a Replace can change those while keys wait.
type keyBytes struct {
	runs  []keyRun
	bytes int
	spare []byte
	bulk  bool // keys are coming so fast that copying them would cost a fifth of the time
}

// keyRun is keys with consecutive numbers, each after its length.
type keyRun struct {
	first, end uint64
	data       []byte
}

const (
	runBytes     = 32 << 10
	mostKeyBytes = 4 << 20
	// bulkKeys, in one call or one log entry, make a bulk load.
	bulkKeys = 1 << 10
)

// keep copies keys, of which the first has the given number, as far as there is room or it must.
func (k *keyBytes) keep(keys probe.Keys, number uint64, must bool) {
	for i := range keys.Len {
		key := keys.Type.Bytes(keys.From(i).First)
		if k.bytes+len(key) > mostKeyBytes && !must {
			return
		}
		if last := len(k.runs) - 1; last < 0 || k.runs[last].end != number || len(k.runs[last].data) >= runBytes {
			k.runs, k.spare = append(k.runs, keyRun{number, number, k.spare[:0]}), nil
		}
		run := &k.runs[len(k.runs)-1]
		run.data = append(binary.LittleEndian.AppendUint32(run.data, uint32(len(key))), key...)
		k.bytes += 4 + len(key)
		run.end++
		number++
	}
}

// takeOver moves a tray's keys to the end of k, and raises their numbers by shift.
func (k *keyBytes) takeOver(tray *keyBytes, shift uint64) {
	for _, run := range tray.runs {
		k.runs = append(k.runs, keyRun{run.first + shift, run.end + shift, run.data})
	}
	if tray.bytes > 0 {
		k.bytes, tray.spare, k.spare = k.bytes+tray.bytes, k.spare, nil
		clear(tray.runs)
		tray.runs, tray.bytes = tray.runs[:0], 0
	}
}

func (k *keyBytes) forgetBelow(number uint64) {
	n := 0
	for ; n < len(k.runs) && k.runs[n].end <= number; n++ {
		k.bytes, k.spare = k.bytes-len(k.runs[n].data), k.runs[n].data
	}
	k.runs = slices.Delete(k.runs, 0, n)
}

// renumber returns the digests of the kept keys from number first on, and gives
// those keys the numbers just below end.
func (k *keyBytes) renumber(first, end uint64, hasher probe.Hasher, t probe.KeyType) (digests []probe.Digest) {
	var kept []probe.Keys
	for _, run := range k.runs {
		for number, data := run.first, run.data; number < run.end; number++ {
			size := binary.LittleEndian.Uint32(data)
			key := probe.Keys{Type: t, First: unsafe.Pointer(new(data[4 : 4+size])), Len: 1}
			if t.Inline() {
				key.First = unsafe.Pointer(new([4]uint64)) // which is aligned, and holds any
				copy(unsafe.Slice((*byte)(key.First), size), data[4:])
			}
			if data = data[4+size:]; number >= first {
				kept, digests = append(kept, key), append(digests, hasher.HashKey(t, key.First))
			}
		}
	}
	*k = keyBytes{}
	for i, key := range kept {
		k.keep(key, end-uint64(len(kept)-i), true)
	}
	return digests
}
