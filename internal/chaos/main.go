// Command chaos is the soak. Several processes add, claim, rebuild and restart
// on one filter while its servers are broken. A round is one fault, or two that
// overlap. After each round a ledger in the parent process, which owes nothing to
// the library, checks the promises, and the false-positive rate is measured.
//
//	go run ./internal/chaos -topology cluster -faults 250 -seed 1
package main

import (
	"flag"
	"log"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"time"

	"github.com/bloomsync/bloomsync/internal/redistest"
)

var (
	topologyName = flag.String("topology", "sentinel", "sentinel or cluster")
	faults       = flag.Int("faults", 20, "number of rounds, each with a fault")
	overlap      = flag.Float64("overlap", 1.0/3, "share of the rounds that have a second fault")
	seed         = flag.Uint64("seed", 1, "picks the faults; their timing varies from run to run")
	mirror       = flag.Bool("mirror", false, "use a mirrored filter, and also write and read through Remote")
	only         = flag.String("only", "", "begin every round with the fault of this name")
	then         = flag.String("then", "", "make every second fault the one of this name")
	verbose      = flag.Bool("v", false, "print each fault")
)

func main() {
	log.SetFlags(log.Ltime)
	if role := os.Getenv(workerVariable); role != "" {
		work(role)
		return
	}
	flag.Parse()
	var program redistest.Program
	defer program.Close()
	s := newSoak(&program, rand.New(rand.NewPCG(*seed, 0)))
	catalogue, seconds := s.faultsNamed(*only), s.faultsNamed(*then)
	counts, start := map[string]int{}, time.Now()
	for n := 0; n < *faults; n++ {
		// Every kind comes once before any comes again.
		if n%len(catalogue) == 0 {
			s.rng.Shuffle(len(catalogue), func(i, j int) { catalogue[i], catalogue[j] = catalogue[j], catalogue[i] })
		}
		round := []fault{catalogue[n%len(catalogue)]}
		if s.rng.Float64() < *overlap {
			round = append(round, seconds[s.rng.IntN(len(seconds))])
		}
		for _, f := range round {
			counts[f.name]++
		}
		if *verbose {
			log.Printf("%d: %s", n, names(round))
		}
		s.run(n, round)
	}
	s.finish()
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		log.Printf("%4d × %s", counts[name], name)
	}
	log.Printf("%s, seed %d: %d rounds in %v and no broken promise; %s", *topologyName, *seed, *faults, time.Since(start).Round(time.Second), s.summary())
}
