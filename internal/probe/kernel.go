package probe

import "math/bits"

// The portable kernels. They are always compiled, so that tests can compare the
// assembly with them.

// findMissingBits returns one bit for each word of l that lacks its bit of p, eight
// bits apart.
func (l *Line) findMissingBits(p pattern) uint64 {
	present := l[0].Load()>>(p&63)&1 |
		l[1].Load()>>(p>>8&63)&1<<8 |
		l[2].Load()>>(p>>16&63)&1<<16 |
		l[3].Load()>>(p>>24&63)&1<<24 |
		l[4].Load()>>(p>>32&63)&1<<32 |
		l[5].Load()>>(p>>40&63)&1<<40 |
		l[6].Load()>>(p>>48&63)&1<<48 |
		l[7].Load()>>(p>>56&63)&1<<56
	return uint64(^p&unusedWords) >> 6 &^ present
}

// hasAllBits is findMissingBits(p) == 0 for a pattern that has a bit in each word.
func (l *Line) hasAllBits(p uint64) bool {
	return (l[0].Load()>>(p&63))&(l[1].Load()>>(p>>8&63))&(l[2].Load()>>(p>>16&63))&(l[3].Load()>>(p>>24&63))&
		(l[4].Load()>>(p>>32&63))&(l[5].Load()>>(p>>40&63))&(l[6].Load()>>(p>>48&63))&(l[7].Load()>>(p>>56&63))&1 != 0
}

// hasOneLine reports whether so many probes test one line, and a bit in each word of it.
func (t *Table) hasOneLine(probes int) bool { return probes == 1 && t.unusedWordPatterns == nil }

func (t *Table) testGo(d Digest, probes int) bool {
	if t.hasOneLine(probes) {
		return t.lines[scale(d.Lo, uint64(len(t.lines)))].hasAllBits(d.Hi)
	}
	first := t.lines[scale(d.Lo, uint64(len(t.lines)))].findMissingBits(newPattern(d.Hi, t.geometry.Bits))
	for i := 1; i < probes && first == 0; i++ {
		if s := t.geometry.Locate(d, i); t.lines[s.Line].findMissingBits(s.pattern) != 0 {
			return false
		}
	}
	return first == 0
}

func (g *Group) testGo(d Digest) (found bool) {
	if len(g.Tables) == 1 { // with no branch on the result
		return g.Tables[0].testGo(d, int(g.Tables[0].geometry.Probes))
	}
	for i := 0; i < len(g.Tables) && !found; i++ {
		t := &g.Tables[i]
		found = t.testGo(d, int(t.geometry.Probes))
	}
	return found
}

func (t *Table) addGo(d Digest) (changed bool, counted int) {
	s := Location{scale(d.Lo, uint64(len(t.lines))), newPattern(d.Hi, t.geometry.Bits)}
	for i := 1; ; i++ {
		line := &t.lines[s.Line]
		missing := line.findMissingBits(s.pattern)
		changed = changed || missing != 0
		if s.Line < t.counted {
			counted += bits.OnesCount64(missing)
		}
		for ; missing != 0; missing &= missing - 1 {
			shift := bits.TrailingZeros64(missing)
			line[shift/8&7].Or(1 << (s.pattern >> shift & 63))
		}
		if i == int(t.geometry.Probes) {
			return changed, counted
		}
		s = t.geometry.Locate(d, i)
	}
}

// prefetchWindow is how many lines the portable batch kernels prefetch at a time.
const prefetchWindow = 128

// prefetchGo starts to load the lines of the first digests, and returns their number.
func (t *Table) prefetchGo(digests []Digest, probes int) int {
	if len(t.lines) <= cachedLines {
		return len(digests)
	}
	var lines [prefetchWindow]*Line
	digests = digests[:min(len(digests), prefetchWindow/probes)]
	for i, d := range digests {
		lines[i*probes] = &t.lines[scale(d.Lo, uint64(len(t.lines)))]
		for j := 1; j < probes; j++ {
			lines[i*probes+j] = &t.lines[t.geometry.Locate(d, j).Line]
		}
	}
	prefetch(lines[:len(digests)*probes])
	return len(digests)
}

func (t *Table) testBatchGo(digests []Digest, found []bool, probes int) {
	for i := 0; i < len(digests); {
		for end := i + t.prefetchGo(digests[i:], probes); i < end; i++ {
			if d := digests[i]; t.hasOneLine(probes) { // which saves a call
				found[i] = t.lines[scale(d.Lo, uint64(len(t.lines)))].hasAllBits(d.Hi)
			} else {
				found[i] = t.testGo(d, probes)
			}
		}
	}
}

func (t *Table) addBatchGo(digests []Digest, changed []bool) (counted int) {
	for i := 0; i < len(digests); {
		for end := i + t.prefetchGo(digests[i:], int(t.geometry.Probes)); i < end; i++ {
			var n int
			changed[i], n = t.addGo(digests[i])
			counted += n
		}
	}
	return counted
}

func orGo(dst, src []Line) {
	for i := range dst {
		for w := range dst[i] {
			if bits := src[i][w].Load(); bits&^dst[i][w].Load() != 0 {
				dst[i][w].Or(bits)
			}
		}
	}
}

func andGo(dst, src []Line) {
	for i := range dst {
		for w := range dst[i] {
			if bits := src[i][w].Load(); dst[i][w].Load()&^bits != 0 {
				dst[i][w].And(bits)
			}
		}
	}
}
