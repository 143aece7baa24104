package main

import "slices"

// J. Andrew Rogers's MetroHash, cut into the steps that a key's length selects.
// Its portable twin is go-metro.

// blockSize is what the main loop consumes at a time. The rest of a key is
// taken in parts: one for each bit of its length.
const blockSize = 32

// smallParts are the parts after that of 16 bytes.
var smallParts = []uint64{8, 4, 2, 1}

// metro is one of the two hashes. Its state is one value for each of its words.
// Both the state and the main loop start from Hasher.start.
type metro interface {
	words() int
	blockConstants() [4]uint64
	// mixBlockState mixes v, the four words of the main loop, and leaveBlocks then folds them into the state.
	mixBlockState(a arithmetic, v [4]value)
	leaveBlocks(a arithmetic, only guard, v [4]value, state []value)
	sixteen(a arithmetic, only guard, state []value, words [2]value)
	small(a arithmetic, only guard, state []value, size uint64, word value)
	// finish returns the two words of the digest.
	finish(a arithmetic, state []value) (lo, hi value)
}

// absorbBlockWord takes word i of a block into v.
func absorbBlockWord(m metro, a arithmetic, only guard, v [4]value, i int, word value) {
	only(v[i], func(x value) {
		a.add(x, a.times(word, m.blockConstants()[i]))
		a.rotate(x, 29)
		a.add(x, v[(i+2)%4])
	})
}

// stirBlocks ends the main loop.
func stirBlocks(m metro, a arithmetic, v [4]value, rotation uint64) {
	k := m.blockConstants()
	for i, s := range [4]struct{ into, a, b, c int }{{2, 0, 3, 1}, {3, 1, 2, 0}, {0, 0, 2, 3}, {1, 1, 3, 2}} {
		t := a.sum(v[s.a], v[s.b])
		a.multiply(t, k[i%2])
		a.add(t, v[s.c])
		a.rotate(t, rotation)
		a.multiply(t, k[1-i%2])
		a.xor(v[s.into], t)
	}
}

func partTimes(a arithmetic, size uint64, word value, k uint64) value {
	if size == 8 {
		return a.times(word, k)
	}
	return a.narrowTimes(word, k)
}

type metro64 struct{}

func (metro64) words() int { return 1 }

func (metro64) blockConstants() [4]uint64 {
	return [4]uint64{0xd6d018f5, 0xa2aa033b, 0x62992fc1, 0x30bc5b29}
}

func (m metro64) mixBlockState(a arithmetic, v [4]value) {
	stirBlocks(m, a, v, 37)
	a.xor(v[0], v[1])
}

func (metro64) leaveBlocks(a arithmetic, only guard, v [4]value, state []value) {
	only(state[0], func(h value) { a.add(h, v[0]) })
}

func (m metro64) sixteen(a arithmetic, only guard, state []value, words [2]value) {
	k := m.blockConstants()
	var v [2]value
	for i := range v {
		v[i] = a.times(words[i], k[2])
		a.add(v[i], state[0])
		a.rotate(v[i], 29)
		a.multiply(v[i], k[3])
	}
	for i, factor := range []uint64{k[0], k[3]} {
		t := a.rotated(a.times(v[i], factor), 21)
		a.add(t, v[1-i])
		a.xor(v[i], t)
	}
	only(state[0], func(h value) { a.add(h, v[1]) })
}

func (m metro64) small(a arithmetic, only guard, state []value, size uint64, word value) {
	k := m.blockConstants()
	only(state[0], func(h value) {
		a.add(h, partTimes(a, size, word, k[3]))
		t := a.rotated(h, []uint64{55, 26, 48, 37}[slices.Index(smallParts, size)])
		a.multiply(t, k[1])
		a.xor(h, t)
	})
}

func (m metro64) finish(a arithmetic, state []value) (lo, hi value) {
	h := state[0]
	a.xor(h, a.rotated(h, 28))
	a.multiply(h, m.blockConstants()[0])
	a.xor(h, a.rotated(h, 29))
	return h, a.times(h, golden)
}

type metro128 struct{}

func (metro128) words() int { return 2 }

func (metro128) blockConstants() [4]uint64 {
	return [4]uint64{0xc83a91e1, 0x8648dbdb, 0x7bdec03b, 0x2f5870a5}
}

func (m metro128) mixBlockState(a arithmetic, v [4]value) { stirBlocks(m, a, v, 21) }

func (metro128) leaveBlocks(a arithmetic, only guard, v [4]value, state []value) {
	for i := range state {
		only(state[i], func(h value) { a.set(h, v[i]) })
	}
}

// absorb returns h with a part of the key in it.
func (m metro128) absorb(a arithmetic, h value, size uint64, word value) value {
	t := partTimes(a, size, word, m.blockConstants()[2])
	a.add(t, h)
	a.rotate(t, 33)
	a.multiply(t, m.blockConstants()[3])
	return t
}

// cross mixes word i of v with the other one.
func (m metro128) cross(a arithmetic, v []value, i int, rotation uint64) {
	k := m.blockConstants()
	t := a.times(v[i], k[2+i])
	a.add(t, v[1-i])
	a.rotate(t, rotation)
	a.multiply(t, k[1-i])
	a.xor(v[i], t)
}

func (m metro128) sixteen(a arithmetic, only guard, state []value, words [2]value) {
	v := []value{m.absorb(a, state[0], 8, words[0]), m.absorb(a, state[1], 8, words[1])}
	for i := range v {
		m.cross(a, v, i, 45)
		only(state[i], func(h value) { a.set(h, v[i]) })
	}
}

func (m metro128) small(a arithmetic, only guard, state []value, size uint64, word value) {
	step := slices.Index(smallParts, size)
	i, v := step%2, slices.Clone(state)
	v[i] = m.absorb(a, state[i], size, word)
	m.cross(a, v, i, []uint64{27, 46, 22, 58}[step])
	only(state[i], func(h value) { a.set(h, v[i]) })
}

func (m metro128) finish(a arithmetic, v []value) (lo, hi value) {
	for step, k := range m.blockConstants() {
		i := step % 2
		t := a.times(v[i], k)
		a.add(t, v[1-i])
		a.add(v[i], a.rotated(t, []uint64{13, 37}[i]))
	}
	return v[0], v[1]
}

// mix is probe.mix. It clobbers x.
func mix(a arithmetic, x value) value {
	a.xor(x, a.shifted(x, 30))
	a.multiply(x, 0xbf58476d1ce4e5b9)
	a.xor(x, a.shifted(x, 27))
	a.multiply(x, 0x94d049bb133111eb)
	a.xor(x, a.shifted(x, 31))
	return x
}

// integerDigest is Hasher.Int. It clobbers key.
func integerDigest(a arithmetic, key, seed value) (lo, hi value) {
	a.multiply(key, golden)
	a.add(key, seed)
	lo = mix(a, key)
	return lo, a.times(lo, golden)
}
