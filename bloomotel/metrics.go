// Package bloomotel exports the metrics of bloomsync filters to OpenTelemetry. It
// is a module of its own, so that bloomsync does not depend on OpenTelemetry.
//
// The instruments are those of package bloomprom, under OpenTelemetry's
// conventions: bloomsync_lag_seconds is bloomsync.lag, with the unit s.
package bloomotel

import (
	"context"
	"errors"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/metrics"
)

// RegisterFilter observes f's contents, with the attribute filter=name, until Unregister.
func RegisterFilter[K bloomsync.Key](provider metric.MeterProvider, name string, f *bloomsync.Filter[K]) (metric.Registration, error) {
	r := newRegistry(provider, name)
	observe(r, f.Stats, metrics.Contents)
	return r.register()
}

// RegisterShared observes s's contents and its link to Redis, with its name as
// the attribute filter, until Unregister. A collection does not touch Redis.
func RegisterShared[K bloomsync.Key](provider metric.MeterProvider, s *bloomsync.Shared[K]) (metric.Registration, error) {
	r := newRegistry(provider, s.Status().Name)
	observe(r, s.Stats, metrics.Contents)
	observe(r, s.Status, metrics.Replica)
	return r.register()
}

// RegisterGuard observes the counts of g, with the attribute filter=name, until Unregister.
func RegisterGuard[K bloomsync.Key, V any](provider metric.MeterProvider, name string, g *bloomsync.Guard[K, V]) (metric.Registration, error) {
	r := newRegistry(provider, name)
	observe(r, g.Stats, metrics.Guard)
	return r.register()
}

// registry gathers instruments for one callback.
type registry struct {
	meter       metric.Meter
	filter      metric.ObserveOption
	instruments []metric.Observable
	observers   []func(metric.Observer)
	err         error
}

func newRegistry(provider metric.MeterProvider, name string) *registry {
	return &registry{
		meter:  provider.Meter("github.com/bloomsync/bloomsync/bloomotel"),
		filter: metric.WithAttributes(attribute.String("filter", metrics.Label(name))),
	}
}

// nameAndUnit moves the suffixes that Prometheus wants out of a name.
func nameAndUnit(prometheusName string) (name, unit string) {
	name = "bloomsync." + strings.TrimSuffix(prometheusName, "_total")
	for suffix, unit := range map[string]string{"_bytes": "By", "_seconds": "s", "_ratio": "1"} {
		if bare, found := strings.CutSuffix(name, suffix); found {
			return bare, unit
		}
	}
	return name, ""
}

func observe[S any](r *registry, snapshot func() S, list []metrics.Metric[S]) {
	instruments := make([]metric.Float64Observable, len(list))
	for i, m := range list {
		var err error
		if name, unit := nameAndUnit(m.Name); m.IsCounter() {
			instruments[i], err = r.meter.Float64ObservableCounter(name, metric.WithUnit(unit), metric.WithDescription(m.Help))
		} else {
			instruments[i], err = r.meter.Float64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(m.Help))
		}
		r.instruments, r.err = append(r.instruments, instruments[i]), errors.Join(r.err, err)
	}
	r.observers = append(r.observers, func(o metric.Observer) {
		s := snapshot()
		for i, m := range list {
			o.ObserveFloat64(instruments[i], m.Value(s), r.filter)
		}
	})
}

func (r *registry) register() (metric.Registration, error) {
	if r.err != nil {
		return nil, r.err
	}
	return r.meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		for _, observe := range r.observers {
			observe(o)
		}
		return nil
	}, r.instruments...)
}
