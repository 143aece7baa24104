// Package metrics is the list that bloomprom and bloomotel export. Names are in Prometheus's style.
package metrics

import (
	"strings"

	"github.com/bloomsync/bloomsync"
)

// Metric is one number of a snapshot S.
type Metric[S any] struct {
	Name, Help string
	Value      func(S) float64
}

// IsCounter is false for a gauge.
func (m Metric[S]) IsCounter() bool { return strings.HasSuffix(m.Name, "_total") }

// Label makes a filter's name fit to be one.
func Label(name string) string { return strings.ToValidUTF8(name, "\ufffd") }

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}

// Contents describes the bits.
var Contents = []Metric[bloomsync.Stats]{
	{"size_bytes", "Size of the bits.", func(s bloomsync.Stats) float64 { return float64(s.Bytes) }},
	{"layers", "Layers that a lookup of an absent key reads.", func(s bloomsync.Stats) float64 { return float64(s.Layers) }},
	{"capacity_keys", "Keys that the filter was sized for.", func(s bloomsync.Stats) float64 { return float64(s.Capacity) }},
	{"estimated_keys", "Estimate of the keys added.", func(s bloomsync.Stats) float64 { return float64(s.EstimatedKeys) }},
	{"fill_ratio", "Share of the bits that are set.", func(s bloomsync.Stats) float64 { return s.Fill }},
	{"false_positive_ratio", "False positive rate as it is now.", func(s bloomsync.Stats) float64 { return s.FalsePositiveRate }},
	{"target_false_positive_ratio", "False positive rate that was asked for.", func(s bloomsync.Stats) float64 { return s.TargetRate }},
	{"full", "1 if the filter is past capacity and cannot grow.", func(s bloomsync.Stats) float64 { return oneIf(s.Full) }},
}

// Replica describes the link to Redis.
var Replica = []Metric[bloomsync.Status]{
	{"live", "1 while the replica can say no.", func(s bloomsync.Status) float64 { return oneIf(s.Doubt == nil) }},
	{"connected", "1 if the last exchange with Redis succeeded.", func(s bloomsync.Status) float64 { return oneIf(s.Connected) }},
	{"polling", "1 while Pub/Sub is not working.", func(s bloomsync.Status) float64 { return oneIf(s.Polling) }},
	{"lag_seconds", "Time since the replica was last known to hold everything.", func(s bloomsync.Status) float64 { return s.Lag.Seconds() }},
	{"backlog_keys", "Keys not yet known to be in Redis.", func(s bloomsync.Status) float64 { return float64(s.Backlog) }},
	{"log_bytes", "Approximate size of the log in Redis.", func(s bloomsync.Status) float64 { return float64(s.LogBytes) }},
	{"blind", "1 if the filter has a source and Redis does not tell of its restarts.", func(s bloomsync.Status) float64 { return oneIf(s.Blind != nil) }},
	{"last_scan_timestamp_seconds", "When the last scan of the source ended, in any process; 0 if none has.", func(s bloomsync.Status) float64 { return max(0, float64(s.LastScan.Ended.UnixMilli())/1e3) }},
	{"last_scan_duration_seconds", "How long that scan took.", func(s bloomsync.Status) float64 { return s.LastScan.Took.Seconds() }},
	{"last_scan_keys", "Keys that it found.", func(s bloomsync.Status) float64 { return float64(s.LastScan.Keys) }},
	{"last_scan_failures", "Scans that have failed since the last that succeeded.", func(s bloomsync.Status) float64 { return float64(s.LastScan.Failures) }},
	{"reloads_total", "Times that the shards were read again.", func(s bloomsync.Status) float64 { return float64(s.Reloads) }},
	{"repairs_total", "Times that this replica put back lost data.", func(s bloomsync.Status) float64 { return float64(s.Repairs) }},
	{"checkpoints_total", "Checkpoints made by this replica.", func(s bloomsync.Status) float64 { return float64(s.Checkpoints) }},
	{"errors_total", "Failed attempts at background work.", func(s bloomsync.Status) float64 { return float64(s.Errors) }},
}

// Guard counts what a guard has done.
var Guard = []Metric[bloomsync.GuardStats]{
	{"guard_refused_total", "Requests kept from the loader.", func(s bloomsync.GuardStats) float64 { return float64(s.Refused) }},
	{"guard_loads_total", "Calls of the loader.", func(s bloomsync.GuardStats) float64 { return float64(s.Loads) }},
	{"guard_unsure_total", "Requests let through because the filter could not say no.", func(s bloomsync.GuardStats) float64 { return float64(s.Unsure) }},
	{"guard_unsent_total", "Inserts that went ahead while Redis was out of reach.", func(s bloomsync.GuardStats) float64 { return float64(s.Unsent) }},
}
