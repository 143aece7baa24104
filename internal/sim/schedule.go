package sim

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"runtime"
	"slices"
	"time"

	"github.com/bloomsync/bloomsync"
)

const (
	defaultSeed = 0x626c6f6f6d73796e
	xxh3Seed    = 7 // a filter with this seed also has the other hash
)

// setup is the filter of a schedule.
type setup struct {
	capacity     uint64
	rate         float64
	window       time.Duration
	mirror       bool
	mirrorsLater bool // someone may start mirroring
	sharded      bool // snapshots are cut into several shards
	inPlace      bool // replicas reload layers into their old memory, as they do with large ones
	reseeds      bool // a Replace may change the seed and the hash
}

func (s setup) filterWith(keys []string, seed uint64) *bloomsync.Filter[string] {
	opts := []bloomsync.FilterOption{bloomsync.Window(s.window), bloomsync.Seed(seed)}
	if seed == xxh3Seed && !s.sharded { // inThreeShards has the offsets of format 1
		opts = append(opts, bloomsync.XXH3())
	}
	f, err := bloomsync.New[string](s.capacity, s.rate, opts...)
	must(err)
	if s.sharded {
		must(f.UnmarshalBinary(inThreeShards(f)))
	}
	f.AddBatch(keys)
	return f
}

// inThreeShards returns the file of an empty filter with three times its shards,
// following docs/formats.md. The library itself cuts only filters over 256 KiB.
func inThreeShards(f *bloomsync.Filter[string]) []byte {
	file, err := f.MarshalBinary()
	must(err)
	const base, layer, end = 56, 64, 96
	file[base], file[layer] = 3, 3
	sealed := func(b []byte) []byte {
		return binary.LittleEndian.AppendUint32(b, crc32.Checksum(b, crc32.MakeTable(crc32.Castagnoli)))
	}
	return append(sealed(file[:end]), sealed(make([]byte, 3*f.Stats().Bytes))...)
}

func (s setup) saveOptions() []bloomsync.SaveOption {
	if s.mirror {
		return []bloomsync.SaveOption{bloomsync.Mirror()}
	}
	return nil
}

// Outcome is what a schedule has shown.
type Outcome struct {
	Broken []string       // the promises that did not hold
	Counts map[string]int // of faults and recoveries
	Story  func() string
}

// Run plays the schedule of a seed. It must be called in a synctest bubble, and
// never by two goroutines at once. With verbose, the story has every command.
func Run(seed uint64, withTable, verbose bool) Outcome {
	goroutines := runtime.NumGoroutine()
	w := &world{
		rand: rand.New(rand.NewPCG(seed, 1)), netRand: rand.New(rand.NewPCG(seed, 2)),
		start: time.Now(), verbose: verbose, wake: make(chan struct{}, 1), counts: map[string]int{},
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.master, w.swept = w.addServer(), map[string]bool{}
	w.setup = setup{
		capacity: pick[uint64](w.rand, 100, 400), rate: pick(w.rand, 0.01, 0.01, 1e-4, 1e-9), window: pick(w.rand, 0, 0, 0, 0, 8*time.Second, 5*time.Minute),
		mirror: w.rand.IntN(3) == 0, sharded: w.rand.IntN(3) == 0, reseeds: w.rand.IntN(6) == 0,
	}
	w.setup.inPlace = w.rand.IntN(5) == 0
	w.setup.mirrorsLater = !w.setup.mirror && !withTable && rand.New(rand.NewPCG(seed, 3)).IntN(4) == 0
	reloadInPlace(w.setup.inPlace)
	seedIDs(seed)
	w.reseeded = w.setup.sharded && w.setup.window != 0 // layers of two sizes cannot share a window, as if their seeds differed
	if withTable {
		w.drawTable()
	}
	w.log("%+v", w.setup)
	w.play()
	if w.stopFaults(); withTable {
		w.checkTable()
	} else {
		w.checkRecovery()
	}
	w.checkNothingIsLeft(goroutines)
	return Outcome{w.broken, w.counts, w.story}
}

func (w *world) addServer() *server {
	s := newServer(fmt.Sprint("redis", len(w.servers)+1))
	s.publish = func(channel, message string) { w.publish(s, channel, message) }
	s.refusesInfo = w.table != nil && w.table.blind
	w.servers = append(w.servers, s)
	return s
}

func (w *world) anyRole() role {
	if w.setup.mirror || w.setup.mirrorsLater {
		return pick(w.rand, shared, shared, shared, remote, remote, readOnly)
	}
	return pick(w.rand, shared, shared, shared, shared, shared, readOnly)
}

// play makes the calls and stages the faults. Each schedule has only some kinds
// of each, so that rare combinations are not drowned by the rest.
func (w *world) play() {
	var moves []func()
	steps, startProcess := steps, w.startProcess
	if w.table != nil {
		steps, startProcess = tableSteps, func(r role) { w.startService(r, len(w.alive()) == 0 || w.rand.IntN(3) > 0) }
	}
	if w.setup.mirrorsLater {
		steps = append(slices.Clip(steps), step{"start mirroring", 2, writers, (*process).startMirroring})
	}
	for _, s := range steps {
		for range s.weight * pick(w.rand, 0, 1, 1, s.weight/6+1) {
			moves = append(moves, func() {
				if p := w.anyReady(s.roles); p != nil {
					w.count("call: " + s.name)
					s.do(p)
				}
			})
		}
	}
	for range pick(w.rand, 0, 2, 2, 3, 3, 4, 4, 6, 10) {
		f := pick(w.rand, pick(w.rand, faults...), pick(w.rand, faults...), pick(w.rand, faults[:lossyFaults]...))
		for range 1 + w.rand.IntN(4) {
			moves = append(moves, func() { w.stage(f) })
		}
	}
	start := func() {
		if len(w.alive()) < 6 {
			startProcess(w.anyRole())
		}
	}
	moves = append(moves, start, start)

	if w.setup.sharded {
		saver := w.newProcess(remote)
		saver.save()
		w.runUntil(time.Minute, w.idle)
		saver.stop()
	}
	startProcess(shared)
	for range w.rand.IntN(3) {
		w.pass(between(w.rand, 0, 30*time.Millisecond))
		start()
	}
	w.runUntil(time.Minute, w.idle)
	for range 5 + w.rand.IntN(35) {
		w.snapshots = append(w.snapshots, w.master.snapshot())
		if w.rand.IntN(3) == 0 {
			w.fuses = append(w.fuses, &fuse{w.rand.IntN(20), func() { w.snapshots = append(w.snapshots, w.master.snapshot()) }})
		}
		pick(w.rand, moves...)()
		w.pass(between(w.rand, 1, pick(w.rand, 3*time.Millisecond, 30*time.Millisecond, 300*time.Millisecond, 3*time.Second)))
	}
}

func (w *world) idle() bool { return w.calls == 0 }
