// Command bench measures bloomsync beside its rivals and prints Markdown tables.
//
//	go run -C bench . [flags] suite...
package main

import (
	"flag"
	"fmt"
	"log"
	"maps"
	"os"
	"runtime/pprof"
	"slices"

	"github.com/bloomsync/bloomsync"
)

var (
	largeKeys   = flag.Float64("large", 1e8, "keys in the large filters; 0 leaves them out")
	smallKeys   = flag.Float64("small", 1e5, "keys in the small filters; 0 leaves them out")
	profilePath = flag.String("cpuprofile", "", "file for a profile of the whole run")
	usesXXH3    = flag.Bool("xxh3", false, "use XXH3 in the suites that time one hash")
	rounds      = flag.Int("rounds", 7, "rounds of each measurement; the median counts")
)

func hashOptions() []bloomsync.FilterOption {
	if *usesXXH3 {
		return []bloomsync.FilterOption{bloomsync.XXH3()}
	}
	return nil
}

var suites = map[string]func(){
	"local":      localSuite,
	"even":       evenSuite,
	"texts":      textsSuite,
	"lengths":    lengthsSuite,
	"rates":      ratesSuite,
	"snapshot":   withServer(snapshotSuite),
	"lookups":    withServer(lookupsSuite),
	"writes":     withServer(writesSuite),
	"remote":     withServer(remoteSuite),
	"batches":    withServer(batchesSuite),
	"cold":       withServer(coldSuite),
	"latency":    withServer(latencySuite),
	"cost":       withServer(costSuite),
	"homemade":   withServer(homemadeSuite),
	"group":      withServer(groupSuite),
	"bitmap":     withServer(bitmapSuite),
	"redisbloom": withServer(redisbloomSuite),
	"sweep":      withServer(sweepSuite),
	"replicas":   withServer(replicasSuite),
	"scale":      scaleSuite,
	"command":    commandSuite,
	"serve":      withServer(serveSuite),
	"links":      withServer(linksSuite),
	"guard":      withServer(guardSuite),
	"layers":     layersSuite,
	"rebuild":    withServer(rebuildSuite),
}

func main() {
	log.SetFlags(0)
	flag.Usage = func() {
		log.Printf("usage: go run -C bench . [flags] suite...\nsuites: %v", slices.Sorted(maps.Keys(suites)))
		flag.PrintDefaults()
	}
	flag.Parse()
	if flag.NArg() == 0 || slices.ContainsFunc(flag.Args(), func(name string) bool { return suites[name] == nil }) {
		flag.Usage()
		os.Exit(2)
	}
	if *profilePath != "" {
		check(pprof.StartCPUProfile(must(os.Create(*profilePath))))
		defer pprof.StopCPUProfile()
	}
	for _, name := range flag.Args() {
		fmt.Printf("## %s\n", name)
		suites[name]()
	}
}
