package sim

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/expect"
)

var (
	seed      = flag.Uint64("seed", 0, "replay this schedule and print its story")
	commands  = flag.Bool("commands", false, "with -seed, also print each command")
	first     = flag.Uint64("first", 1, "the first seed")
	schedules = flag.Uint64("schedules", 0, "how many seeds to run (default 400; 100 with -short, 40 with -race)")
	runFor    = flag.Duration("for", 0, "stop after this long")
	keepGoing = flag.Bool("keep-going", false, "list all failing seeds, with no stories")
)

type quiet struct{}

func (quiet) Printf(context.Context, string, ...any) {}

func TestMain(m *testing.M) {
	flag.Parse()
	if *schedules == 0 {
		*schedules = uint64(expect.Scaled(400))
		if testing.Short() {
			*schedules = min(*schedules, 100)
		}
	}
	redis.SetLogger(quiet{})
	runtime.GOMAXPROCS(1) // goroutines hand over to each other all the time, which is faster on one thread
	debug.SetGCPercent(1000)
	os.Exit(m.Run())
}

func play(t *testing.T, seed uint64, withTable, verbose bool) (o Outcome) {
	defer func() {
		if p := recover(); p != nil {
			t.Fatalf("seed %d: %v; %q", seed, p, o.Broken)
		}
	}()
	synctest.Test(t, func(*testing.T) { o = Run(seed, withTable, verbose) })
	return o
}

func TestSchedules(t *testing.T) { playAll(t, false) }

func TestTables(t *testing.T) { playAll(t, true) }

func playAll(t *testing.T, withTable bool) {
	if *seed != 0 {
		o := play(t, *seed, withTable, *commands)
		if fmt.Print(o.Story()); len(o.Broken) > 0 {
			t.Fatal(o.Broken)
		}
		return
	}
	counts, failures, start, played := map[string]int{}, map[string][]uint64{}, time.Now(), uint64(0)
	for ; played < *schedules && (*runFor == 0 || time.Since(start) < *runFor); played++ {
		seed := *first + played
		o := play(t, seed, withTable, false)
		for what, n := range o.Counts {
			counts[what] += n
		}
		if len(o.Broken) > 0 && !*keepGoing {
			t.Fatalf("%s\n%s\nreplay it with: go test ./internal/sim -run %s -seed %d", o.Story(), o.Broken[0], t.Name(), seed)
		}
		for _, promise := range o.Broken {
			failures[promise] = append(failures[promise], seed)
		}
	}
	for _, what := range slices.Sorted(maps.Keys(counts)) {
		t.Logf("%9d  %s", counts[what], what)
	}
	t.Logf("%d schedules from seed %d in %v", played, *first, time.Since(start).Round(time.Second))
	for _, promise := range slices.Sorted(maps.Keys(failures)) {
		seeds := failures[promise]
		t.Errorf("%s: %d seeds, such as %v", promise, len(seeds), seeds[:min(len(seeds), 12)])
	}
}

func TestASeedReplaysExactly(t *testing.T) {
	if expect.RaceEnabled {
		t.Skip("the race detector makes the scheduler order runnable goroutines at random")
	}
	seeds := []uint64{276, 835} // a frozen process opens several connections
	for i := range *schedules / 8 {
		seeds = append(seeds, *first+i)
	}
	for _, seed := range seeds {
		a, b := play(t, seed, seed%2 == 0, true), play(t, seed, seed%2 == 0, true)
		if !slices.Equal(a.Broken, b.Broken) || !maps.Equal(a.Counts, b.Counts) {
			t.Errorf("seed %d: the outcomes differ:\n%q %v\n%q %v", seed, a.Broken, a.Counts, b.Broken, b.Counts)
		}
		if traceA, traceB := a.Story(), b.Story(); traceA != traceB {
			t.Errorf("seed %d: the traces differ %s", seed, describeFirstDifference(traceA, traceB))
		}
	}
}

// describeFirstDifference returns the number of the first line at which a and b differ, and the lines around it.
func describeFirstDifference(a, b string) string {
	linesA, linesB, index := strings.Split(a, "\n"), strings.Split(b, "\n"), 0
	for index < min(len(linesA), len(linesB)) && linesA[index] == linesB[index] {
		index++
	}
	excerpt := func(lines []string) string {
		return strings.Join(lines[max(0, index-4):min(len(lines), index+2)], "\n")
	}
	return fmt.Sprintf("at line %d:\n%s\nsecond run:\n%s", index+1, excerpt(linesA), excerpt(linesB))
}
