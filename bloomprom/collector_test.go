package bloomprom_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/bloomprom"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func TestScrape(t *testing.T) {
	ctx, proxy := t.Context(), redistest.Start(t).Proxy()
	s := expect.Must(bloomsync.OpenFrom(ctx, proxy.Client(), "users", func(_ context.Context, add func(string)) error {
		add("ann")
		return nil
	}, bloomsync.CreateIfMissing(1000, 0.01), bloomsync.Grace(0)))
	guard := bloomsync.NewGuard(s, func(context.Context, string) (int, error) { return 0, nil })
	expect.Error(t, expect.ErrorOf(guard.Get(ctx, "absent")), bloomsync.ErrAbsent)
	full := expect.Must(bloomsync.New[string](10, 0.01, bloomsync.Fixed()))
	full.AddBatch(expect.Named("key", 1000))
	proxy.Cut()
	expect.OK(t, s.AddBatch(ctx, expect.Named("key", 3)))

	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(bloomprom.NewSharedCollector(s), bloomprom.NewGuardCollector("users", guard), bloomprom.NewFilterCollector("local\xff", full))
	if problems := expect.Must(testutil.GatherAndLint(registry)); len(problems) > 0 {
		t.Errorf("%+v", problems)
	}
	got := map[string]float64{}
	for _, family := range expect.Must(registry.Gather()) {
		for _, m := range family.GetMetric() {
			got[family.GetName()+" "+m.GetLabel()[0].GetValue()] = m.GetGauge().GetValue() + m.GetCounter().GetValue()
		}
	}
	for name, want := range map[string]float64{
		"bloomsync_backlog_keys users": 3, "bloomsync_live users": 1, "bloomsync_target_false_positive_ratio users": 0.01,
		"bloomsync_last_scan_keys users": 1, "bloomsync_last_scan_timestamp_seconds users": float64(s.Status().LastScan.Ended.UnixMilli()) / 1e3,
		"bloomsync_guard_refused_total users": 1, "bloomsync_full local\ufffd": 1, "bloomsync_size_bytes users": float64(s.Stats().Bytes),
	} {
		if got[name] != want {
			t.Errorf("%s is %v, want %v", name, got[name], want)
		}
	}
	proxy.Heal()
	expect.OK(t, s.Close(ctx))
}

func ExampleNewFilterCollector() {
	seen, err := bloomsync.New[string](1_000_000, 0.01)
	if err != nil {
		panic(err)
	}
	fmt.Println(prometheus.Register(bloomprom.NewFilterCollector("seen", seen)))
	// Output: <nil>
}
