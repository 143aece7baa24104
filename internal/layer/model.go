package layer

import (
	"math"
	"sort"

	"github.com/bloomsync/bloomsync/internal/probe"
)

// The classic formula assumes that bits are spread evenly. Here they come a
// line at a time, and the fuller lines give most of the false positives, so a
// filter sized by it would have 1.5 times its rate. This model sums over the
// Poisson distribution of keys on a line instead.

const (
	// targetBudgetShare is the share of its budget that a full layer uses on average.
	targetBudgetShare = 0.87
	// maxSizeOverhead is the most that fewer probes may cost, against the classic size.
	maxSizeOverhead = 1.145
)

// lineRate returns the chance that one probe passes, for load probes per line,
// and the squared coefficient of variation of that chance between lines.
func lineRate(load float64, lineBits uint8) (mean, cv2 float64) {
	stayClear := 1 - float64(lineBits)/probe.LineBits
	if load*(1-stayClear) > 40 {
		return 1, 0
	}
	reach := 10*math.Sqrt(load) + 30
	n := math.Max(0, math.Floor(load-reach))
	logFactorial, _ := math.Lgamma(n + 1)
	weight, unset := math.Exp(n*math.Log(load)-load-logFactorial), math.Pow(stayClear, n)
	var square float64
	for ; n < load+reach; n++ {
		pass := 1 - unset
		for b := lineBits; b > 1; b /= 2 {
			pass *= pass
		}
		mean += weight * pass
		square += weight * pass * pass
		weight *= load / (n + 1)
		unset *= stayClear
	}
	return mean, math.Max(0, square/(mean*mean)-1)
}

// modelRate returns the expected false positive rate of g when it holds keys,
// and a bound on the relative standard deviation between such filters.
func modelRate(g probe.Geometry, keys float64) (rate, deviation float64) {
	if keys <= 0 {
		return 0, 0
	}
	probes, lines := float64(g.Probes), float64(g.Lines())
	line, cv2 := lineRate(keys*probes/lines, g.Bits)
	// A key's probes share a shard, and shards are not equally full.
	unevenShards := math.Pow(1+probes*cv2/float64(g.ShardLines), probes*(probes-1)/2)
	return math.Min(1, math.Pow(line, probes)*unevenShards), probes * math.Sqrt(cv2/lines)
}

// CountedShards is how many of the first shards are the sample for the fill of all.
// Counting every bit would make all writers share one counter. The sample grows
// with the bits of a key, because the rate then rises faster with the fill.
func CountedShards(g probe.Geometry) int {
	keyBits := max(8, g.KeyBits())
	wantKeys := float64(2048 * keyBits * keyBits)
	shardKeys := 0.7 * float64(8*g.ShardBytes()) / float64(g.KeyBits())
	return int(math.Min(float64(g.Shards), math.Ceil(wantKeys/shardKeys)))
}

func countedShare(g probe.Geometry) float64 { return float64(CountedShards(g)) / float64(g.Shards) }

// KeysAt estimates the keys in g from the set bits in its counted shards.
func KeysAt(g probe.Geometry, setBits int64) float64 {
	return keysInSample(g, countedShare(g), setBits)
}

func keysInSample(g probe.Geometry, share float64, setBits int64) float64 {
	all := 8 * float64(g.Bytes())
	counted := all * share
	fill := math.Min(float64(setBits), counted-0.5) / counted
	return -math.Log1p(-fill) * all / float64(g.KeyBits())
}

// minSampleKeys gives an estimate a standard deviation of 2%.
const minSampleKeys = 2500

// EstimateKeys is KeysAt for reports. While the sample has too few keys, it
// doubles it by calling countBits for the shards from first to before end.
func EstimateKeys(g probe.Geometry, setBits int64, countBits func(first, end int) (int64, error)) (float64, error) {
	shardCount := CountedShards(g)
	for shardCount < int(g.Shards) && setBits < minSampleKeys*int64(g.KeyBits()) {
		end := min(2*shardCount, int(g.Shards))
		moreBits, err := countBits(shardCount, end)
		if err != nil {
			return 0, err
		}
		setBits, shardCount = setBits+moreBits, end
	}
	return keysInSample(g, float64(shardCount)/float64(g.Shards), setBits), nil
}

// setBitsAt is the inverse of KeysAt.
func setBitsAt(g probe.Geometry, keys float64) int64 {
	all := 8 * float64(g.Bytes())
	return int64(math.Ceil(-math.Expm1(-keys*float64(g.KeyBits())/all) * all * countedShare(g)))
}

// capacityMargin is four standard deviations of KeysAt. A layer is sized for its
// capacity plus this, so that exactly capacity keys never make it grow.
func capacityMargin(g probe.Geometry, capacity uint64) float64 {
	share, collisions := countedShare(g), 1.5/float64(g.KeyBits())
	return 1 + 4*math.Sqrt(float64(capacity)*(collisions+1-share)/share)
}

// meetsBudget reports whether g keeps within budget until it counts as full. Small
// filters differ from one another, so they get a margin of three standard deviations.
func meetsBudget(g probe.Geometry, capacity uint64, budget float64) bool {
	rate, deviation := modelRate(g, float64(capacity)+capacityMargin(g, capacity))
	return rate <= targetBudgetShare*budget && rate*(1+3*deviation) <= budget
}

// splitIntoShards divides about lines lines into equal shards, and never returns more.
func splitIntoShards(kind probe.Geometry, lines uint64) probe.Geometry {
	shards := (lines + probe.MaxShardLines - 1) / probe.MaxShardLines
	kind.Shards, kind.ShardLines = uint32(shards), uint16(lines/shards)
	return kind
}

// probeLayouts lists the useful combinations of Probes and Bits, the fastest first.
var probeLayouts = func() []probe.Geometry {
	list := []probe.Geometry{{Probes: 1, Bits: 1}, {Probes: 1, Bits: 2}, {Probes: 1, Bits: 4}, {Probes: 1, Bits: 8}, {Probes: 2, Bits: 4}}
	for probes := uint8(2); probes <= probe.MaxProbes; probes++ {
		list = append(list, probe.Geometry{Probes: probes, Bits: 8})
	}
	return list
}()

// TransientGeometry returns a geometry for short-lived keys, where speed matters more
// than size. It is not stored.
func TransientGeometry(capacity uint64, rate float64) probe.Geometry {
	g, _ := findGeometryForRate(capacity, rate, 3) // what fits in memory as digests fits as bits
	return g
}

// findGeometryForRate returns the geometry with the fewest probes that holds capacity keys
// within budget and allowance × the classic size, or else the smallest that holds them.
func findGeometryForRate(capacity uint64, budget, allowance float64) (best probe.Geometry, ok bool) {
	classicBytes := float64(capacity) * -math.Log(budget) / (math.Ln2 * math.Ln2) / 8
	// A few more lines cost a tiny filter nothing.
	allowed := math.Max(allowance*classicBytes, 1024)
	high := uint64(math.Min(MaxBytes/probe.LineBytes, 64*classicBytes+1<<16))
	for _, kind := range probeLayouts {
		if ok && kind.Probes > best.Probes && (float64(best.Bytes()) <= allowed || kind.Probes > best.Probes+1) {
			break
		}
		if !meetsBudget(splitIntoShards(kind, high), capacity, budget) {
			continue
		}
		for low := uint64(0); high-low > 1; {
			if mid := low + (high-low)/2; meetsBudget(splitIntoShards(kind, mid), capacity, budget) {
				high = mid
			} else {
				low = mid
			}
		}
		best, ok = splitIntoShards(kind, high), true
	}
	return best, ok
}

// findGeometryForBytes returns the geometry of at most bytes with the lowest rate.
func findGeometryForBytes(capacity, bytes uint64) (best probe.Geometry, rate float64) {
	rate = math.Inf(1)
	for _, kind := range probeLayouts {
		g := splitIntoShards(kind, bytes/probe.LineBytes)
		if r, _ := modelRate(g, float64(capacity)); r < rate && rate > MinRate {
			best, rate = g, r
		}
	}
	return best, rate
}

// findCapacity returns the most keys, up to maxKeys, that g holds within budget.
func findCapacity(g probe.Geometry, maxKeys uint64, budget float64) uint64 {
	const steps = 1024
	share := func(i int) uint64 { return max(1, uint64(float64(maxKeys)*float64(i)/steps)) }
	return share(sort.Search(steps, func(i int) bool { return !meetsBudget(g, share(i+1), budget) }))
}
