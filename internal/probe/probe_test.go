package probe

import (
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"
)

func newTestTable(g Geometry) Table {
	return NewTable(g, make([]Line, g.Lines()), int(g.Shards+1)/2)
}

func readWords(t Table) (words []uint64) {
	for i := range t.lines {
		for w := range t.lines[i] {
			words = append(words, t.lines[i][w].Load())
		}
	}
	return words
}

func randomDigests(rng *rand.Rand, n int) []Digest {
	digests := make([]Digest, n)
	for i := range digests {
		digests[i] = Digest{rng.Uint64(), rng.Uint64()}
	}
	return digests
}

// compareKernels compares every way to add and test with the bit offsets that
// Geometry gives, which is also what Redis is sent.
func compareKernels(t *testing.T, g Geometry, added, asked []Digest) {
	t.Helper()
	expected := make([]uint64, 8*g.Lines())
	each := func(d Digest, visit func(word *uint64, mask uint64)) {
		offsets := g.AppendOffsets(nil, d)
		if len(offsets) != g.KeyBits() {
			t.Fatalf("%+v: %d offsets for a key of %d bits", g, len(offsets), g.KeyBits())
		}
		for _, offset := range offsets {
			visit(&expected[g.Shard(d)*g.ShardBytes()/8+int(offset/64)], 1<<(offset%64))
		}
	}
	var expectedChanged []bool
	for _, d := range added {
		changed := false
		each(d, func(word *uint64, mask uint64) { changed = changed || *word&mask == 0; *word |= mask })
		expectedChanged = append(expectedChanged, changed)
	}

	singly := func(add func(*Table, Digest) (bool, int64)) func(*Table) {
		return func(table *Table) {
			for i, d := range added {
				if changed, _ := add(table, d); changed != expectedChanged[i] {
					t.Fatalf("%+v: add %d reports changed = %v", g, i, changed)
				}
			}
		}
	}
	batched := func(add func(*Table, *[Chunk]bool)) func(*Table) {
		return func(table *Table) {
			var changed [Chunk]bool
			if add(table, &changed); !slices.Equal(changed[:len(added)], expectedChanged) {
				t.Fatalf("%+v: a batch reports other changes", g)
			}
		}
	}
	var table Table
	for name, add := range map[string]func(*Table){
		"single": singly((*Table).Add),
		"try":    singly((*Table).TryAdd),
		"single shared": singly(func(table *Table, d Digest) (bool, int64) {
			table.writers.enterAtomicMode()
			return table.TryAdd(d)
		}),
		"single sealed": singly(func(table *Table, d Digest) (bool, int64) {
			table.Seal()
			return table.Add(d)
		}),
		"set": func(table *Table) {
			for _, d := range added {
				table.Set(d)
			}
			table.Recount()
		},
		"batch": batched(func(table *Table, changed *[Chunk]bool) {
			table.PrefetchForWrite(added)
			table.AddBatch(added, changed)
		}),
		"batch shared": batched(func(table *Table, changed *[Chunk]bool) {
			table.writers.enterAtomicMode()
			table.AddBatch(added, changed)
		}),
	} {
		table = newTestTable(g)
		add(&table)
		if !slices.Equal(readWords(table), expected) {
			t.Fatalf("%+v: %s sets other bits", g, name)
		}
		count := table.Count()
		if table.Edit(func() {}); table.Count() != count {
			t.Fatalf("%+v: %s counted %d bits of %d", g, name, count, table.Count())
		}
	}

	has := func(d Digest) (found bool) {
		found = true
		each(d, func(word *uint64, mask uint64) { found = found && *word&mask != 0 })
		return found
	}
	empty := newTestTable(Geometry{1, 1, 2, 8})
	for _, group := range []Group{{Tables: []Table{table}}, {Tables: []Table{empty, table, empty}}} {
		batch := make([]bool, len(asked))
		group.TestBatch(asked, batch)
		for i, d := range asked {
			if group.Test(d) != has(d) || batch[i] != has(d) {
				t.Fatalf("%+v: digest %d tests %v, and %v in a batch", g, i, group.Test(d), batch[i])
			}
		}
		c := newCurrent(Hasher{1, integerHash}, noLength, group.Tables...)
		for key := range uint64(len(asked)) {
			if found := testKey(c.Load(), word64Key, unsafe.Pointer(&key)); found != has(c.Load().Hasher.HashInteger(key)) {
				t.Fatalf("%+v: key %d tests %v", g, key, found)
			}
		}
	}
}

func TestKernelsAgree(t *testing.T) {
	forEachKernelSet(t, testKernelsAgree)
}

func testKernelsAgree(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for _, size := range []Geometry{{Shards: 1, ShardLines: 1}, {Shards: 1, ShardLines: 7}, {Shards: 5, ShardLines: 3}, {Shards: 3, ShardLines: MaxShardLines}} {
		for _, size.Bits = range []uint8{1, 2, 4, 8} {
			for _, size.Probes = range []uint8{1, 2, 3, MaxProbes} {
				for _, n := range []int{0, 1, 17, prefetchWindow + 1, Chunk} {
					added := randomDigests(rng, n)
					if n > 2 {
						added[0], added[1], added[2] = Digest{}, Digest{^uint64(0), ^uint64(0)}, added[3]
						for key := range n / 4 {
							added[4+key] = Hasher{1, integerHash}.HashInteger(uint64(key))
						}
					}
					compareKernels(t, size, added, append(randomDigests(rng, n/2), added[:n-n/2]...))
				}
			}
		}
	}
}

func FuzzKernelsAgree(f *testing.F) {
	f.Add(uint64(1), uint8(1), uint16(9), uint8(2), uint8(3), uint8(40))
	f.Fuzz(func(t *testing.T, seed uint64, shards uint8, lines uint16, probes, lineBits, n uint8) {
		g := Geometry{uint32(shards%4 + 1), lines%64 + 1, probes%MaxProbes + 1, 1 << (lineBits % 4)}
		digests := randomDigests(rand.New(rand.NewPCG(seed, 0)), int(n))
		forEachKernelSet(t, func(t *testing.T) { compareKernels(t, g, digests[:n/2], digests) })
	})
}

func newFilledTable(g Geometry, digests []Digest) *Table {
	table := newTestTable(g)
	table.addBatchGo(digests, make([]bool, len(digests)))
	return &table
}

func TestOrAndKernelsAgree(t *testing.T) {
	g := Geometry{3, Chunk - 1, 1, 8}
	digests := randomDigests(rand.New(rand.NewPCG(3, 3)), 20_000)
	other := newFilledTable(g, digests[10_000:])
	for _, shared := range []bool{false, true} {
		or, and := newFilledTable(g, digests[:10_000]), newFilledTable(g, digests[:10_000])
		before := readWords(*or)
		if shared {
			or.writers.enterAtomicMode()
			and.writers.enterAtomicMode()
		}
		or.Or(other)
		and.And(other)
		gotOr, gotAnd := readWords(*or), readWords(*and)
		for i, w := range readWords(*other) {
			if gotOr[i] != before[i]|w || gotAnd[i] != before[i]&w {
				t.Fatalf("shared %v: word %d is wrong", shared, i)
			}
		}
	}
}

// An exclusive holder's plain stores must not undo the bits of a concurrent writer.
func TestTable_ConcurrentWritersLoseNoBits(t *testing.T) {
	g := Geometry{1, 4, 1, 1}
	for round := range uint64(3000) {
		digests := randomDigests(rand.New(rand.NewPCG(round, 0)), 3*Chunk)
		together, other := newTestTable(g), newFilledTable(g, digests[Chunk:2*Chunk])
		var (
			wg    sync.WaitGroup
			ready atomic.Bool
		)
		wg.Go(func() {
			ready.Store(true)
			together.AddBatch(digests[:Chunk], new([Chunk]bool))
			together.Or(other)
		})
		for !ready.Load() && runtime.NumCPU() > 1 && isAccelerated() { // spinning makes them start together
		}
		for _, d := range digests[2*Chunk:] {
			if round%2 == 0 {
				together.Add(d)
			} else {
				together.TryAdd(d)
			}
		}
		if wg.Wait(); !slices.Equal(readWords(together), readWords(*newFilledTable(g, digests))) {
			t.Fatalf("round %d lost bits", round)
		}
	}
}

func TestTable_WritersWaitForExclusiveHolder(t *testing.T) {
	writers := []func(*Table){func(table *Table) { table.Edit(func() { table.addGo(Digest{}) }) }}
	if isAccelerated() {
		writers = append(writers, func(table *Table) { table.Add(Digest{}) }, func(table *Table) { table.TryAdd(Digest{}) },
			func(table *Table) { table.AddBatch([]Digest{{}}, new([Chunk]bool)) })
	}
	for i, write := range writers {
		table := newTestTable(Geometry{1, 1, 1, 8})
		table.writers.state.Store(exclusiveHolder)
		var wg sync.WaitGroup
		wg.Go(func() { write(&table) })
		time.Sleep(20 * time.Millisecond)
		early := table.testGo(Digest{}, 1)
		table.writers.state.Add(-exclusiveHolder)
		if wg.Wait(); early || !table.testGo(Digest{}, 1) {
			t.Errorf("writer %d has written too early, or not at all", i)
		}
	}
}

func TestSeal_RefusesOnlyTryAdd(t *testing.T) {
	for _, crowded := range []bool{false, true} {
		g, key := newCurrent(Hasher{1, metro64Hash}, manyLengths, newTestTable(Geometry{1, 4, 1, 8})).Load(), "key"
		table, d := &g.Tables[0], g.Hasher.HashString(key)
		if crowded {
			table.writers.enterAtomicMode()
		}
		table.Seal()
		if _, count := table.TryAdd(d); count != Refused || addKey(g, stringKey, unsafe.Pointer(&key)) != Refused || g.Test(d) {
			t.Error("a sealed table has taken a key")
		}
		if table.writers.state.Load()&atomicMode != 0 && !crowded {
			t.Error("a refused Add has entered atomic mode")
		}
		// Replicas take over the layers of a scan, and add to them as they are.
		digests := randomDigests(rand.New(rand.NewPCG(4, 4)), 2)
		table.Add(digests[0])
		if table.AddBatch(digests[1:], new([Chunk]bool)); !g.Test(digests[0]) || !g.Test(digests[1]) {
			t.Error("Add or AddBatch has lost a key")
		}
		table.Unseal()
		if changed, _ := table.TryAdd(d); !changed || !g.Test(d) {
			t.Error("an unsealed table has refused a key")
		}
	}
}

func TestSeal_AppliesToBlockedWriters(t *testing.T) {
	if !isAccelerated() {
		t.Skip("only the assembly takes the gate")
	}
	table := newTestTable(Geometry{1, 1, 1, 8})
	table.writers.state.Store(exclusiveHolder)
	var wg sync.WaitGroup
	wg.Go(func() { table.TryAdd(Digest{}) })
	for table.writers.state.Load()&atomicMode == 0 {
		runtime.Gosched()
	}
	table.Seal()
	table.writers.state.Add(-exclusiveHolder)
	if wg.Wait(); table.testGo(Digest{}, 1) {
		t.Error("the waiter has written to a sealed table")
	}
}

func TestAddBatch_DoesNotEnterAtomicMode(t *testing.T) {
	table := newTestTable(Geometry{1, 64, 1, 8})
	var wg sync.WaitGroup
	for seed := range uint64(4) {
		wg.Go(func() {
			for digests := randomDigests(rand.New(rand.NewPCG(seed, 0)), 20*Chunk); len(digests) > 0; digests = digests[20:] {
				table.AddBatch(digests[:20], new([Chunk]bool))
			}
		})
	}
	if wg.Wait(); table.writers.state.Load() != 0 || isAccelerated() && table.Count() != table.scanSetBits() {
		t.Errorf("the lock state is %x, and %d bits count as %d", table.writers.state.Load(), table.scanSetBits(), table.Count())
	}
}

// The generator repeats these numbers.
func TestLayoutMatchesGenerator(t *testing.T) {
	if !hasAssembly {
		t.Skip("no assembly in this build")
	}
	var (
		v View
		b Table
		w writerState
	)
	geometry := unsafe.Offsetof(b.geometry)
	layout, err := os.ReadFile("gen/layout.go")
	if err != nil {
		t.Fatal(err)
	}
	for name, value := range map[string]uintptr{
		"groupSeed": unsafe.Offsetof(v.Hasher) + unsafe.Offsetof(v.Hasher.Seed), "groupTables": unsafe.Offsetof(v.Tables),
		"viewSeeded": unsafe.Offsetof(v.seeded), "viewLinesAVX2": unsafe.Offsetof(v.linesAVX2), "viewLinesAVX512": unsafe.Offsetof(v.linesAVX512), "viewLineCount": unsafe.Offsetof(v.lineCount),
		"viewFixedLength": unsafe.Offsetof(v.fixedLength), "viewVariableLengthLimit": unsafe.Offsetof(v.variableLengthLimit),
		"viewUsesAssembly": unsafe.Offsetof(v.usesAssembly),
		"tableLines":       unsafe.Offsetof(b.lines), "tableShards": geometry + unsafe.Offsetof(b.geometry.Shards),
		"tableShardLines": geometry + unsafe.Offsetof(b.geometry.ShardLines), "tableProbes": geometry + unsafe.Offsetof(b.geometry.Probes),
		"tableUnusedWordPatterns": unsafe.Offsetof(b.unusedWordPatterns), "tableCounted": unsafe.Offsetof(b.counted), "tableWriters": unsafe.Offsetof(b.writers), "tableSize": unsafe.Sizeof(b),
		"lockState": unsafe.Offsetof(w.writerLock), "counterPlan": unsafe.Offsetof(w.plan), "counterAdded": unsafe.Offsetof(w.added),
		"exclusiveHolder": exclusiveHolder, "atomicMode": atomicMode, "sealed": sealed, "planCorrectionShift": correctionShift, "cachedLines": cachedLines, "maxKernelKey": maxKernelKey, "maxKeysPerCall": maxKeysPerCall,
		"bytesKey": uintptr(bytesKey), "word64Key": uintptr(word64Key), "int32Key": uintptr(int32Key), "uint32Key": uintptr(uint32Key),
		"viewXXH3DigestBytes": unsafe.Offsetof(v.xxh3DigestBytes), "minXXH3Length": minXXH3Length, "maxXXH3Length": maxXXH3Length,
		"stateFlip4To8": uintptr(stateFlip4To8), "stateFlipFirst": uintptr(stateFlipFirst), "stateFlipLast": uintptr(stateFlipLast), "stateSeed": uintptr(stateSeed),
		"viewOneLineWriters": unsafe.Offsetof(v.oneLineWriters), "viewTop": unsafe.Offsetof(v.top),
		"stateMidSecret": stateMidSecret, "stateLastSecret": stateLastSecret,
		"kernelsAVX512": uintptr(avx512),
	} {
		if !regexp.MustCompile(fmt.Sprintf(`\t%s += %d\s`, name, value)).Match(layout) {
			t.Errorf("gen/layout.go should have %s = %d", name, value)
		}
	}
}
