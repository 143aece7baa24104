package integration

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
)

// switchableSource gives the first rowCount of rows.
type switchableSource struct {
	rows     []string
	rowCount atomic.Int64
}

func newSwitchableSource(rowCount int) *switchableSource {
	s := &switchableSource{rows: expect.Named("row", rowCount)}
	s.rowCount.Store(int64(rowCount))
	return s
}

func (s *switchableSource) scan(ctx context.Context, add func(string)) error {
	return newSource(s.rows[:s.rowCount.Load()])(ctx, add)
}

func TestRebuild_ShrunkSourceIsRefusedUnlessAllowed(t *testing.T) {
	_, rdb := startParallelServer(t)
	source := newSwitchableSource(10_000)
	s := openFrom(t, rdb, source.scan, create, noGrace)
	for _, rowCount := range []int64{0, 0, 999} { // a refusal must not lower the baseline
		source.rowCount.Store(rowCount)
		expect.Error(t, s.Rebuild(ctx, source.scan), bloomsync.ErrShrunk)
		assertContainsAfterSync(t, s, source.rows)
	}
	if scan := inspectFilter(rdb).LastScan; scan.Failures != 3 || scan.Keys != 0 {
		t.Errorf("LastScan=%+v, expected 3 failures", scan)
	}
	source.rowCount.Store(1000)
	expect.OK(t, s.Rebuild(ctx, source.scan))
	source.rowCount.Store(99)
	expect.Error(t, s.Rebuild(ctx, source.scan), bloomsync.ErrShrunk)
	expect.OK(t, s.Rebuild(ctx, source.scan, bloomsync.AllowShrink()))
	assertAbsentAfterSync(t, s, source.rows[99:])
	source.rowCount.Store(0)
	expect.OK(t, s.Rebuild(ctx, source.scan)) // 99 keys are too few to judge by
}

func TestAutoRebuild_ShrunkSourceIsRefusedAndReported(t *testing.T) {
	_, rdb := startParallelServer(t)
	source := newSwitchableSource(10_000)
	s := openFrom(t, rdb, source.scan, create, noGrace, bloomsync.AutoRebuild(bloomsync.RebuildPolicy{Age: 50 * time.Millisecond}))
	source.rowCount.Store(0)
	waitUntil(t, "the refusal", func() bool { return errors.Is(s.Status().LastError, bloomsync.ErrShrunk) })
	assertContainsAfterSync(t, s, source.rows)
}

func TestSource_ShrunkRescanLeavesFilterIncomplete(t *testing.T) {
	server, rdb := startParallelServer(t)
	source := newSwitchableSource(10_000)
	expect.OK(t, openFrom(t, rdb, source.scan, create, noGrace).Close(ctx))
	source.rowCount.Store(0)
	server.RestartFrom(server.Dump())
	expect.Error(t, expect.ErrorOf(bloomsync.OpenFrom(ctx, rdb, name, source.scan)), bloomsync.ErrShrunk)
	expect.Error(t, getLoadError(rdb), bloomsync.ErrIncomplete)
	openFrom(t, rdb, source.scan, bloomsync.AllowShrink())
	expect.OK(t, getLoadError(rdb))
}

func TestSource_GoexitInBackgroundScanAndEventHandlerIsSurvived(t *testing.T) {
	_, rdb := startParallelServer(t)
	var scanCount, scanEventCount atomic.Int64
	s := openFrom(t, rdb, func(context.Context, func(string)) error {
		if scanCount.Add(1) == 2 {
			runtime.Goexit()
		}
		return nil
	}, create, noGrace, bloomsync.AutoRebuild(bloomsync.RebuildPolicy{Age: 50 * time.Millisecond}), bloomsync.OnEvent(func(e bloomsync.Event) {
		if e.Kind == bloomsync.EventScan {
			scanEventCount.Add(1)
		}
		runtime.Goexit()
	}))
	waitUntil(t, "later scans and their events", func() bool { return scanCount.Load() > 2 && scanEventCount.Load() > 2 })
	if err := s.Status().LastError; err == nil || !strings.Contains(err.Error(), "Goexit") {
		t.Errorf("LastError=%v, expected an error that names Goexit", err)
	}
}

func TestOpenFrom_RebuildsAtLowerRate(t *testing.T) {
	t.Parallel()
	for rate, scanCount := range map[float64]int32{1e-9: 2, 1e-16: 3} { // wider digests take two scans
		t.Run(fmt.Sprint(rate), func(t *testing.T) {
			_, rdb := startParallelServer(t)
			db := newTable(1000)
			earlier := openFrom(t, rdb, db.scan, bloomsync.CreateIfMissing(1000, 1e-3), noGrace)
			s := openFrom(t, rdb, db.scan, bloomsync.CreateIfMissing(1000, rate), noGrace)
			if stats := s.Stats(); stats.TargetRate != rate || stats.FalsePositiveRate > rate || db.scans.Load() != scanCount {
				t.Errorf("after %d scans: %+v", db.scans.Load(), stats)
			}
			waitForConvergence(t, rdb, db.all(), s, earlier)

			// The rate binds only the opening.
			expect.OK(t, s.Rebuild(ctx, db.scan, bloomsync.Resize(0, 0.01)))
			expect.OK(t, s.Close(ctx))
			if stats := inspectFilter(rdb).Stats; stats.TargetRate != 0.01 || db.scans.Load() != scanCount+1 {
				t.Errorf("after %d scans: %+v", db.scans.Load(), stats)
			}
		})
	}
}

// constantRunID makes INFO look as it is reported to on ElastiCache Serverless.
type constantRunID struct{}

func (constantRunID) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (constantRunID) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }
func (constantRunID) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		err := next(ctx, cmds)
		for _, cmd := range cmds {
			if info, ok := cmd.(*redis.StringCmd); ok && cmd.Name() == "info" {
				info.SetVal("# Server\r\nredis_version:7.1\r\nrun_id:0\r\n\r\n# Replication\r\nrole:master\r\n")
			}
		}
		return err
	}
}

func TestOpenFrom_BlindServerIsScannedAtEachStart(t *testing.T) {
	server, rdb := startParallelServer(t)
	rdb.AddHook(constantRunID{})
	db := newTable(100)
	first := openFrom(t, rdb, db.scan, create, noGrace)
	if first.Status().Blind == nil || db.scans.Load() != 1 {
		t.Fatalf("after %d scans: %+v", db.scans.Load(), first.Status())
	}
	dump := server.Dump()
	db.insert(t, first, "lost", 100)
	expect.OK(t, first.Close(ctx))
	server.RestartFrom(dump)

	bystander := openShared(t, rdb, noGrace)
	db.setScanHook(func(ctx context.Context) error {
		return expect.ErrorOf(bystander.TestFresh(ctx, "absent")) // a start must not make others fail open
	})
	expect.OK(t, checkContainsAll(openFrom(t, rdb, db.scan, noGrace), db.all()))
	assertContainsAfterSync(t, bystander, db.all())
}
