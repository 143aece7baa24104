package protocol

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// Cases that the simulator meets only once in tens of thousands of schedules.

var (
	smallSpec = expect.Must(layer.Request{Capacity: 1000, Rate: 0.01}.ForRate())
	present   = new(Clock).At(epoch)
)

// committed returns the meta hash after edit.
func committed(t *testing.T, m Meta, edit Edit) Meta {
	t.Helper()
	c := NewChange(uint64(m.Head.Stamp) << 4)
	expect.OK(t, c.Run(edit, m, present))
	at := Position{c.Now.Stamp, 1}
	stamps := []*Stamp{&c.Next.Cutoff, &c.Next.Rebuild.From}
	for i := range c.Next.Layers {
		stamps = append(stamps, &c.Next.Layers[i].Born)
	}
	for _, stamp := range stamps {
		if *stamp == AtCommit {
			*stamp = at.Stamp
		}
	}
	if c.Log == RestartLog {
		c.Next.Watermark = at
	}
	return Meta{State: c.Next, Health: Sound, Version: at, Head: at}
}

func created(t *testing.T) Meta {
	return committed(t, Meta{Health: Absent}, Create(Creation{Spec: smallSpec}))
}

func digests(prefix string, n int) (all []probe.Digest) {
	for _, key := range expect.Named(prefix, n) {
		all = append(all, smallSpec.HashString(key))
	}
	return all
}

// copyOf returns a copy that has followed m and then taken keys, which its journal has forgotten.
func copyOf(t *testing.T, m Meta, keys []probe.Digest) *localCopy {
	c := &localCopy{}
	rejoin(t, c, m)
	c.layers[0].apply(keys, m.Head.Stamp+1)
	c.layers[0].newest = m.Head.Stamp + 1
	return c
}

func rejoin(t *testing.T, c *localCopy, m Meta) {
	c.join(m, present)
	expect.OK(t, expect.ErrorOf(c.matchState(present)))
	c.settle(present)
}

func TestACopyKeepsItsKeysWhileItLoadsAFilterThatAnotherHasRestored(t *testing.T) {
	m, keys := created(t), digests("key", 100)
	c := copyOf(t, m, keys)
	m.Health = NoLog
	restored := committed(t, m, restore(m, m.State, Scans{}, c.everything(present)))
	c.adopt(restored.State, restored.Version) // the new log goes on from the head of the lost one
	if expect.OK(t, expect.ErrorOf(c.matchState(present))); len(c.list().Tables) == 0 || !c.list().Test(keys[0]) {
		t.Error("it says no")
	}
}

func TestNewKeysNeverGoToALayerThatARebuildWillDrop(t *testing.T) {
	m := committed(t, created(t), BeginRebuild("owner", Resize{}))
	grown := m.Layers[0]
	grown.Step = 3
	m = committed(t, m, repair{version: m.Version, layers: []lostLayer{{Layer: grown}}}.edit)
	if m.Top().Born < m.Rebuild.From || len(m.Layers) != 3 {
		t.Errorf("%+v", m.State)
	}
}

func TestRoomIsReservedBeforeManyKeysAreMergedIntoTheTopLayer(t *testing.T) {
	c, anew := copyOf(t, created(t), digests("key", 900)), created(t)
	anew.Layers[0].ID = "ffffffffffffffff"
	rejoin(t, c, anew)
	first, _ := c.repair()
	reserved := committed(t, anew, first.edit)
	c.adopt(reserved.State, reserved.Version)
	c.settle(present)
	second, _ := c.repair()
	if merged := committed(t, reserved, second.edit); first.layers != nil || reserved.Top().Capacity > 150 || len(merged.Layers) != 1 || merged.Top().Capacity != 1000 {
		t.Errorf("after the first commit %+v, and after the second %+v", reserved.Layers, merged.Layers)
	}

	rebuilding, scanned := committed(t, created(t), BeginRebuild("owner", Resize{})), expect.Must(layer.New(smallSpec.FirstShape(epoch)))
	scanned.Data.Add(digests("row", 900))
	scan := Scan{List: layer.NewList(smallSpec, []layer.Layer{scanned}), KeysBeside: map[string]float64{rebuilding.Top().ID: 0}}
	if top := committed(t, rebuilding, ReserveFor(scan)).Layers[1]; top.Capacity > 150 {
		t.Errorf("writers may add %d keys beside the scan", top.Capacity)
	}
}

func TestAScanIsNotFoldedIntoALayerThatLoadedTooLateToReserveRoom(t *testing.T) {
	r, scanned := &Replica{}, expect.Must(layer.New(smallSpec.FirstShape(epoch)))
	r.copy = copyOf(t, created(t), nil)
	scan := Scan{List: layer.NewList(smallSpec, []layer.Layer{scanned})}
	r.copy.layers[0].loaded = false
	r.Describe(&scan)
	r.copy.layers[0].loaded = true
	if r.Describe(&scan); len(scan.KeysBeside) > 0 {
		t.Errorf("it may be folded into %v", scan.KeysBeside)
	}
}

func TestAnUploadOfSomeShardsDoesNotStandForTheOthers(t *testing.T) {
	m, keys := created(t), digests("key", 100)
	old, c := copyOf(t, m, keys).layers[0], copyOf(t, m, nil)
	c.layers[0].Revision = 5
	if c.useUpload(Upload{ID: old.ID, Data: old.bits, Shards: []int{}, Revision: 5}, present); c.layers[0].current() {
		t.Error("the copy takes Redis to have bits that were never sent")
	}
}

func TestAnUndoneExpireIsNotImposedOnALaterReplace(t *testing.T) {
	before := created(t)
	c := copyOf(t, committed(t, before, Expire(time.Hour)), nil)
	if rejoin(t, c, before); c.deadline == nil {
		t.Fatal("the Expire is not missed")
	}
	before.Head.Stamp += 10
	if rejoin(t, c, committed(t, before, Replace(c.list(), Settings{}))); c.deadline != nil {
		t.Error("the new filter is to expire")
	}
}

func TestARepairThatMeetsALostLogSaysSo(t *testing.T) {
	m := created(t)
	m.Health = NoLog
	expect.Error(t, NewChange(0).Run(repair{version: m.Version}.edit, m, present), fault.ErrCorrupt)
}

func TestOpenCreatesAFilterThatIsLostDuringItsFirstLoad(t *testing.T) {
	r := NewReplica(Config{Backlog: 1, Create: &Creation{Spec: smallSpec}}, epoch)
	actions, _, _ := r.Next(epoch)
	join := actions[slices.IndexFunc(actions, func(a Action) bool { _, is := a.(*Join); return is })].(*Join)
	join.Meta = created(t)
	r.Finish(join, epoch)
	if answer(r, Meta{Health: Absent}, epoch) == nil || errors.Is(r.View().Doubt, fault.ErrNotFound) {
		t.Errorf("it does not create it: %v", r.View().Doubt)
	}
}

func TestAWriteThatHasCrossedAFailoverIsAnnounced(t *testing.T) {
	m := created(t)
	c := copyOf(t, m, digests("key", 10))
	c.unannounced = []unannounced{{c.layers[0], m.Head.Stamp + 1, 7}}
	rejoin(t, c, m)
	if c.announceStrays(6); c.layers[0].lacking != nil {
		t.Error("it has not waited for the log")
	}
	if c.announceStrays(7); c.layers[0].lacking == nil {
		t.Error("other replicas will not read the shards")
	}
}

func TestAMarkThatNeverGotItsServerLeadsToASecondScan(t *testing.T) {
	for age, again := range map[time.Duration]bool{time.Millisecond: false, 2 * time.Second: true} {
		m := created(t)
		m.Scans, m.Server = Scans{HasSource: true, Suspected: present.Stamp.Add(-age)}, Identity{ID: "master"}
		if s := committed(t, m, sourceView{}.declare).Scans; s.Server != "master" || (s.Again != beforeAll) != again {
			t.Errorf("after %v: %+v", age, s)
		}
	}
}

// If it waited for its next poll, the mark would look like another's, and cost a second scan.
func TestAReplicaAsksForItsServerAsSoonAsTheFilterHasASource(t *testing.T) {
	m := created(t)
	r := NewReplica(Config{Keys: probe.TypeFor[string](), ReadOnly: true}, epoch)
	r.phase, r.copy, r.lastBegan = following, copyOf(t, m, nil), epoch
	if a := r.nextOnLog(present); a != nil {
		t.Fatalf("an idle replica does %+v", a)
	}
	r.copy.meta.Scans.HasSource = true
	if a, _ := r.nextOnLog(present).(*Exchange); a == nil || !a.Identify {
		t.Errorf("it does %+v", a)
	}
}

// Its bits have taken keys since, which a new master may hold in another layer.
func TestACheckpointThatWasPlannedBeforeLeavingTheLogUploadsNothing(t *testing.T) {
	for _, left := range []bool{false, true} {
		m := created(t)
		r := NewReplica(Config{Keys: probe.TypeFor[string]()}, epoch)
		r.phase, r.copy, r.mustCheckpoint = following, copyOf(t, m, digests("key", 10)), true
		m.Head.Stamp++
		r.copy.meta, r.copy.cursor = m, m.Head
		planned := r.nextCheckpoint(present).(*Commit)
		if left {
			r.fallOffLog()
		}
		c := NewChange(1)
		if err := c.Run(planned.Edit, m, present); (err != nil) != left || (len(c.Writes) == 0) != left {
			t.Errorf("left the log: %v; %d writes, %v", left, len(c.Writes), err)
		}
	}
}

func TestAKeyInSeveralLostEntriesIsSentOnce(t *testing.T) {
	m, keys := created(t), digests("key", 10)
	c := copyOf(t, m, nil)
	for i, part := range [][]probe.Digest{keys, keys[:4], keys[:6]} {
		entry := Entry{At: Position{Stamp: m.Head.Stamp + Stamp(i)}, Digests: string(smallSpec.Pack(nil, part))}
		c.lost = append(c.lost, lostEntry{Entry: entry})
	}
	// The newest entry sends it, since a removal that spares any of them spares that one.
	if c.settle(present); !slices.Equal(c.lost[0].digests, keys[6:]) || len(c.lost[1].digests) > 0 || !slices.Equal(c.lost[2].digests, keys[:6]) {
		t.Errorf("it will send %+v", c.lost)
	}
}

// Until it has read the result of the scan, the old layers are its only copy of the keys.
func TestACopyKeepsItsOldLayersIfRedisLosesARebuildThatItHasYetToRead(t *testing.T) {
	m, keys := committed(t, created(t), BeginRebuild("owner", Resize{})), digests("key", 100)
	for _, createdAnew := range []bool{false, true} {
		c := copyOf(t, m, keys)
		old, rebuilt := c.layers[0], m.State
		old.newest, old.lastEntry = m.Rebuild.From-1, beforeAll // as after a load
		rebuilt.Cutoff, rebuilt.Rebuild, rebuilt.Layers = m.Rebuild.From, Rebuild{}, slices.Clone(m.Layers[1:])
		rebuilt.Layers[0].Revision = m.Head.Stamp + 1
		c.adopt(rebuilt, Position{Stamp: m.Head.Stamp + 1})
		if createdAnew {
			anew := created(t)
			anew.Layers[0].ID = "ffffffffffffffff"
			if rejoin(t, c, anew); !c.list().Test(keys[0]) {
				t.Error("it says no")
			}
		} else if !slices.ContainsFunc(c.everything(present), func(l lostLayer) bool { return l.Data == old.bits && l.newest != beforeAll }) {
			t.Error("it would restore the old layer empty")
		}
	}
}
