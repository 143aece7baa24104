//go:build linux

package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

var rounds = flag.Int("rounds", 0, "rounds of faults to run against PostgreSQL and Redis")

// schema starts with rows that no process has added, and makes some commits take 8 s.
const schema = `
	CREATE TABLE users (name TEXT PRIMARY KEY, bio TEXT);
	INSERT INTO users SELECT 'first' || i, '' FROM generate_series(0, 59999) i;
	CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(8); RETURN NEW; END';
	CREATE TRIGGER slow AFTER INSERT ON users FOR EACH ROW WHEN (NEW.name LIKE 'slow%') EXECUTE FUNCTION dawdle()`

// gap is how long after a loss a Guard may not have noticed it.
const gap = time.Second

// ledger is what the clients have been told. It shares nothing with the service.
type ledger struct {
	mu       sync.Mutex
	rows     []string // committed, and never to be deleted
	phase    string
	lostAt   time.Time // when Redis came back without some writes
	inserted int
	deleted  int
	counts   map[string]*tally // by phase
}

type tally struct{ found, refusedInGap, refused, absent, absentQueried int }

func (l *ledger) with(do func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	do()
}

func (l *ledger) enter(phase string) {
	l.with(func() {
		if l.phase = phase; l.counts[phase] == nil {
			l.counts[phase] = &tally{}
		}
	})
}

func (l *ledger) insert(at *instance, prefix string) {
	name := fmt.Sprint(prefix, rand.Uint64())
	switch {
	case at.request(http.MethodPut, name) != "200 saved":
	case rand.IntN(5) > 0:
		l.with(func() { l.inserted, l.rows = l.inserted+1, append(l.rows, name) })
	case at.request(http.MethodDelete, name) == "200 deleted":
		l.with(func() { l.inserted, l.deleted = l.inserted+1, l.deleted+1 })
	}
}

func (l *ledger) get(at *instance, name string) {
	began, got := time.Now(), at.request(http.MethodGet, name)
	l.with(func() {
		switch t := l.counts[l.phase]; {
		case strings.HasPrefix(got, "200"):
			t.found++
		case !strings.HasPrefix(got, "404"):
		case began.Before(l.lostAt.Add(gap)):
			t.refusedInGap++
		default:
			t.refused++
		}
	})
}

// getAny favours the newest rows, which a fault is likeliest to lose.
func (l *ledger) getAny(at *instance) {
	var name string
	l.with(func() { name = l.rows[len(l.rows)-1-rand.IntN([]int{20, 2000, len(l.rows)}[rand.IntN(3)])] })
	l.get(at, name)
}

func (l *ledger) getAbsent(at *instance) {
	got := at.request(http.MethodGet, fmt.Sprint("absent", rand.Uint64()))
	l.with(func() {
		if t := l.counts[l.phase]; got == byDatabase {
			t.absent, t.absentQueried = t.absent+1, t.absentQueried+1
		} else if got == byFilter {
			t.absent++
		}
	})
}

func TestSoak(t *testing.T) {
	if *rounds == 0 {
		t.Skip("run make guard")
	}
	url, db := startPostgres(t)
	expect.Must(db.Exec(schema))
	sentinel, l := redistest.StartSentinel(t), &ledger{counts: map[string]*tally{}}
	for i := range 60_000 {
		l.rows = append(l.rows, fmt.Sprint("first", i))
	}
	var instances []*instance
	for range 3 {
		instances = append(instances, newInstance(t, "-db", url, "-redis", sentinel.Watcher.Addr, "-master", redistest.MasterName, "-rebuild-every", "5s"))
	}
	awaitGuarding := func() {
		for _, i := range instances {
			i.awaitGuarding()
		}
	}
	awaitGuarding()

	const calm = "rebuilds only"
	l.enter(calm)
	running, stop := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stop()
	slowly, quickly := func(at *instance) { l.insert(at, "slow") }, func(at *instance) { l.insert(at, "user") }
	for _, do := range []func(*instance){slowly, slowly, slowly, slowly, quickly, quickly, l.getAny, l.getAny, l.getAbsent, l.getAbsent} {
		clients.Go(func() {
			for ; running.Err() == nil; time.Sleep(2 * time.Millisecond) {
				do(instances[rand.IntN(len(instances))])
			}
		})
	}

	faults := faultsOf(t, sentinel, instances, l)
	for range *rounds {
		for _, f := range faults {
			l.enter(calm)
			time.Sleep(12 * time.Second)
			l.enter(f.name)
			f.stage()
			redistest.WaitUntil(t, time.Minute, sentinel.Ready)
			time.Sleep(gap)
			awaitGuarding()
		}
	}
	stop()
	clients.Wait()
	l.enter("every row, at the end")
	for n, name := range l.rows {
		l.get(instances[n%len(instances)], name)
	}
	l.report(t, []string{calm, l.phase}, faults, strings.Count(instances[0].logged(), "bloomsync: scan"))
}

type fault struct {
	name  string
	stage func()
}

func faultsOf(t *testing.T, sentinel *redistest.Sentinel, instances []*instance, l *ledger) []fault {
	roles := func() (master, replica *redistest.Server) {
		if sentinel.Nodes[0].IsMaster() {
			return sentinel.Nodes[0], sentinel.Nodes[1]
		}
		return sentinel.Nodes[1], sentinel.Nodes[0]
	}
	losing := func(lose func()) {
		l.with(func() { l.lostAt = time.Now().Add(time.Hour) })
		lose()
		l.with(func() { l.lostAt = time.Now() })
	}
	restore := func(meanwhile func(*instance), afterwards func(*instance)) {
		master, _ := roles()
		dump := master.Dump()
		time.Sleep(3 * time.Second)
		for _, i := range instances {
			meanwhile(i)
		}
		losing(func() { master.RestartFrom(dump) })
		for _, i := range instances {
			afterwards(i)
		}
	}
	nothing := func(*instance) {}
	return []fault{
		{"a process is killed", func() {
			i := instances[rand.IntN(len(instances))]
			i.kill()
			i.start()
		}},
		{"a failover loses 2 s of writes", func() {
			master, replica := roles()
			resume := redistest.StopReplication(master, replica)
			time.Sleep(2 * time.Second)
			losing(func() {
				master.Kill()
				resume() // before the sentinel has the replica save its configuration
				redistest.WaitUntil(t, time.Minute, func() error {
					if !replica.IsMaster() {
						return errors.New("no failover yet")
					}
					return nil
				})
			})
			master.Restart()
		}},
		{"Redis restarts from a dump 3 s old", func() { restore(nothing, nothing) }},
		{"the same, with all processes killed", func() { restore((*instance).kill, (*instance).start) }},
	}
}

func (l *ledger) report(t *testing.T, phases []string, faults []fault, scans int) {
	for _, f := range slices.Backward(faults) {
		phases = slices.Insert(phases, 1, f.name)
	}
	t.Logf("%d rows inserted, %d deleted; one process heard of %d scans", l.inserted, l.deleted, scans)
	t.Log("| While | Gets of rows | False 404s in the gap | Other false 404s | Gets of absent rows | Share that reached the database |")
	for _, phase := range phases {
		c := l.counts[phase]
		t.Logf("| %s | %d | %d | %d | %d | %.2f%% |", phase, c.found+c.refusedInGap+c.refused, c.refusedInGap, c.refused, c.absent, 100*float64(c.absentQueried)/float64(max(1, c.absent)))
		if c.refused > 0 || c.found == 0 {
			t.Errorf("%s: %+v", phase, *c)
		}
	}
	if calm := l.counts[phases[0]]; calm.absentQueried > calm.absent/50 || l.counts[phases[len(phases)-1]].found != len(l.rows) {
		t.Errorf("the filter does not guard, or not every row was found: %+v", *calm)
	}
}
