// Package bloomprom exports the metrics of bloomsync filters to Prometheus. It
// is a module of its own, so that bloomsync does not depend on Prometheus.
package bloomprom

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/metrics"
)

// NewFilterCollector returns the metrics of f's contents, labelled filter=name.
// A scrape costs what Stats does.
func NewFilterCollector[K bloomsync.Key](name string, f *bloomsync.Filter[K]) prometheus.Collector {
	return newCollector(name, f.Stats, metrics.Contents)
}

// NewSharedCollector returns the metrics of s's contents and of its link to
// Redis, labelled with its name. A scrape does not touch Redis.
func NewSharedCollector[K bloomsync.Key](s *bloomsync.Shared[K]) prometheus.Collector {
	name := s.Status().Name
	return collectors{newCollector(name, s.Stats, metrics.Contents), newCollector(name, s.Status, metrics.Replica)}
}

// NewGuardCollector returns the counts of g, labelled filter=name.
func NewGuardCollector[K bloomsync.Key, V any](name string, g *bloomsync.Guard[K, V]) prometheus.Collector {
	return newCollector(name, g.Stats, metrics.Guard)
}

type collector[S any] struct {
	snapshot     func() S
	metrics      []metrics.Metric[S]
	descriptions []*prometheus.Desc
}

func newCollector[S any](name string, snapshot func() S, list []metrics.Metric[S]) *collector[S] {
	c := &collector[S]{snapshot: snapshot, metrics: list}
	labels := prometheus.Labels{"filter": metrics.Label(name)}
	for _, m := range list {
		c.descriptions = append(c.descriptions, prometheus.NewDesc("bloomsync_"+m.Name, m.Help, nil, labels))
	}
	return c
}

func (c *collector[S]) Describe(out chan<- *prometheus.Desc) {
	for _, d := range c.descriptions {
		out <- d
	}
}

func (c *collector[S]) Collect(out chan<- prometheus.Metric) {
	s := c.snapshot()
	for i, m := range c.metrics {
		kind := prometheus.GaugeValue
		if m.IsCounter() {
			kind = prometheus.CounterValue
		}
		out <- prometheus.MustNewConstMetric(c.descriptions[i], kind, m.Value(s))
	}
}

type collectors []prometheus.Collector

func (cs collectors) Describe(out chan<- *prometheus.Desc) {
	for _, c := range cs {
		c.Describe(out)
	}
}

func (cs collectors) Collect(out chan<- prometheus.Metric) {
	for _, c := range cs {
		c.Collect(out)
	}
}
