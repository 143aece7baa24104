package protocol

import (
	"errors"
	"go/build"
	"os"
	"regexp"
	"testing"
	"time"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// The simulator tests the state machine as a whole. These cases are those that it is too short for.

var epoch = time.Unix(1_800_000_000, 0)

func TestThePackageHasNoRedisClockOrRandomness(t *testing.T) {
	pkg := expect.Must(build.ImportDir(".", 0))
	for _, path := range pkg.Imports {
		if regexp.MustCompile(`redis|rand|^net|^os|/pipe$|/store$`).MatchString(path) {
			t.Errorf("it imports %s", path)
		}
	}
	impure := regexp.MustCompile(`time\.(Now|Since|Until|Sleep|After|NewTimer|Tick)|\tgo `)
	for _, file := range pkg.GoFiles {
		if found := impure.Find(expect.Must(os.ReadFile(file))); found != nil {
			t.Errorf("%s has %s", file, found)
		}
	}
}

// answer gives the replica m for all that it asks about the log at one moment, and returns its first commit.
func answer(r *Replica, m Meta, now time.Time) *Commit {
	for range 10 {
		actions, _, _ := r.Next(now)
		for _, action := range actions {
			switch a := action.(type) {
			case *Join:
				a.Meta = m
			case *Exchange:
				a.Meta = m
			case *Commit:
				return a
			}
			r.Finish(action, now)
		}
	}
	return nil
}

func TestAMissingFilterIsRestoredUnlessATombstoneMayHaveExpired(t *testing.T) {
	for away, restores := range map[time.Duration]bool{TombstoneLife - time.Minute: true, TombstoneLife + time.Minute: false} {
		r := NewReplica(Config{Backlog: 1}, epoch)
		if answer(r, created(t), epoch); r.View().Doubt != nil {
			t.Fatal(r.View().Doubt)
		}
		commit := answer(r, Meta{Health: Absent}, epoch.Add(away))
		if (commit != nil) != restores || errors.Is(r.View().Doubt, fault.ErrNotFound) == restores {
			t.Errorf("after %v: commit %v, doubt %v", away, commit != nil, r.View().Doubt)
		}
	}
}

func TestAJumpOfRedisClockForgetsNothingUntilItHasLasted(t *testing.T) {
	var clock Clock
	const jump = 2 * time.Hour
	for _, step := range []struct{ at, offset, earliest time.Duration }{
		{0, 0, 0},
		{time.Second, jump, 0},
		{2 * time.Second, 0, 0},
		{3 * time.Second, jump, 0},
		{2*time.Second + clockProbation, jump, 0},
		{3*time.Second + clockProbation, jump, jump},
		{4*time.Second + clockProbation, -jump, -jump},
	} {
		now := epoch.Add(step.at)
		clock.Note(Reading{now.Add(step.offset), now, now})
		if m := clock.At(now); m.Redis.Sub(now) != step.offset || m.Earliest.Sub(now) != step.earliest || m.Stamp != Stamp(now.UnixMicro()) {
			t.Errorf("%+v gives %+v", step, m)
		}
	}
}

func TestStampsStayAboveThoseOfAWriterWhoseClockIsAhead(t *testing.T) {
	var clock Clock
	seen := Stamp(epoch.Add(time.Hour).UnixMicro())
	clock.See(seen, epoch)
	if later := clock.At(epoch.Add(time.Second)).Stamp; later != seen+1e6 {
		t.Errorf("a second after %d comes %d", seen, later)
	}
}

func TestAnAddBetweenTwoSeedsDoesNotMakeTheReplicaSayNo(t *testing.T) {
	q := &Queue{keyType: probe.TypeFor[string](), backlog: 100}
	q.rehash(probe.Hasher{Seed: 1}, 0.01)
	q.show(nil, nil, nil)
	q.rehash(probe.Hasher{Seed: 2}, 0.01)
	_, _, err := q.Push(probe.KeysOf(q.keyType, []string{"added"}))
	if doubt := q.View.Load().Doubt; err != nil || !errors.Is(doubt, fault.ErrStale) {
		t.Errorf("before it has the new layers, Doubt = %v and Push returned %v; expected ErrStale and nil", doubt, err)
	}
}
