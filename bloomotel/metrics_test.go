package bloomotel_test

import (
	"context"
	"testing"

	"go.opentelemetry.io/otel/attribute"
	sdk "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/bloomotel"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/metrics"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// collect returns the values by kind, name, unit and filter.
func collect(t *testing.T, reader sdk.Reader) map[string]float64 {
	var collected metricdata.ResourceMetrics
	expect.OK(t, reader.Collect(t.Context(), &collected))
	values := map[string]float64{}
	for _, scope := range collected.ScopeMetrics {
		for _, m := range scope.Metrics {
			kind, points := "gauge", []metricdata.DataPoint[float64](nil)
			switch data := m.Data.(type) {
			case metricdata.Gauge[float64]:
				points = data.DataPoints
			case metricdata.Sum[float64]:
				kind, points = "counter", data.DataPoints
			}
			for _, p := range points {
				filter, _ := p.Attributes.Value(attribute.Key("filter"))
				values[kind+" "+m.Name+" ("+m.Unit+") "+filter.AsString()] = p.Value
			}
		}
	}
	return values
}

func TestCollect(t *testing.T) {
	ctx, reader := t.Context(), sdk.NewManualReader()
	provider := sdk.NewMeterProvider(sdk.WithReader(reader))
	s := expect.Must(bloomsync.Open[string](ctx, redistest.Start(t).Client(), "users", bloomsync.CreateIfMissing(1000, 0.01)))
	guard := bloomsync.NewGuard(s, func(context.Context, string) (int, error) { return 0, nil })
	expect.Error(t, expect.ErrorOf(guard.Get(ctx, "absent")), bloomsync.ErrAbsent)
	full := expect.Must(bloomsync.New[string](10, 0.01, bloomsync.Fixed()))
	full.AddBatch(expect.Named("key", 1000))
	expect.Must(bloomotel.RegisterShared(provider, s))
	expect.Must(bloomotel.RegisterGuard(provider, "users", guard))
	local := expect.Must(bloomotel.RegisterFilter(provider, "local\xff", full))

	got := collect(t, reader)
	for name, want := range map[string]float64{
		"gauge bloomsync.live () users": 1, "gauge bloomsync.target_false_positive (1) users": 0.01, "gauge bloomsync.size (By) users": float64(s.Stats().Bytes),
		"counter bloomsync.guard_refused () users": 1, "gauge bloomsync.full () local\ufffd": 1,
	} {
		if got[name] != want {
			t.Errorf("%s is %v, want %v", name, got[name], want)
		}
	}
	ofUsers := len(metrics.Contents) + len(metrics.Replica) + len(metrics.Guard)
	if expect.OK(t, local.Unregister()); len(got) != ofUsers+len(metrics.Contents) || len(collect(t, reader)) != ofUsers {
		t.Errorf("%d values, and %d after Unregister", len(got), len(collect(t, reader)))
	}
	expect.OK(t, s.Close(ctx))
}
