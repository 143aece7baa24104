package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/bloomsync/bloomsync"
)

// report is what info, list and verify print.
type report struct {
	Filter        string       `json:"filter"`
	Keys          string       `json:"keys,omitempty"`
	Capacity      uint64       `json:"capacity"`
	EstimatedKeys uint64       `json:"estimated_keys"`
	Bytes         uint64       `json:"bytes"`
	Layers        int          `json:"layers"`
	Fill          float64      `json:"fill"`
	Rate          float64      `json:"rate"`
	TargetRate    float64      `json:"target_rate"`
	Hash          string       `json:"hash,omitempty"`
	Full          bool         `json:"full"`
	WindowSeconds float64      `json:"window_seconds,omitempty"`
	Redis         *redisReport `json:"redis,omitempty"`
	Damage        []string     `json:"damage"`
}

type redisReport struct {
	Mirrored      bool           `json:"mirrored"`
	Incomplete    bool           `json:"incomplete"`
	Rebuilding    bool           `json:"rebuilding"`
	TTLSeconds    float64        `json:"ttl_seconds,omitempty"`
	Shards        int            `json:"shards"`
	ShardsPerNode map[string]int `json:"shards_per_node,omitempty"`
	LogEntries    int            `json:"log_entries"`
	LogBytes      uint64         `json:"log_bytes"`
	LastScan      *scanReport    `json:"last_scan,omitempty"`
	Replicas      *rollCall      `json:"replicas,omitempty"`
}

type scanReport struct {
	Ended    time.Time `json:"ended"`
	Seconds  float64   `json:"seconds"`
	Keys     uint64    `json:"keys"`
	Failures int       `json:"failures"`
}

func (s *scanReport) String() string {
	when := fmt.Sprintf("%s (%s)", s.Ended.Format(time.DateTime+" MST"), humanize.Time(s.Ended))
	if s.Failures > 0 {
		return fmt.Sprintf("%s, failed, %d in a row", when, s.Failures)
	}
	return fmt.Sprintf("%s, %s keys in %.1f s", when, showCount(s.Keys), s.Seconds)
}

func newReport(label, keys string, s bloomsync.Stats) report {
	return report{
		Filter: label, Keys: keys, Capacity: s.Capacity, EstimatedKeys: s.EstimatedKeys, Bytes: s.Bytes, Layers: s.Layers, Fill: s.Fill,
		Rate: s.FalsePositiveRate, TargetRate: s.TargetRate, Hash: s.Hash, Full: s.Full, WindowSeconds: s.Window.Seconds(), Damage: []string{},
	}
}

// examine reports damage in the report, and other failures as errors.
func examine(ctx context.Context, p place, everyBit bool) (r report, err error) {
	if p.rdb == nil {
		f, err := load(ctx, p)
		if errors.Is(err, bloomsync.ErrCorrupt) {
			return report{Filter: p.label, Damage: []string{errors.Unwrap(err).Error()}}, nil
		} else if err != nil {
			return r, err
		}
		return newReport(p.label, f.holds().String(), f.stats()), nil
	}
	var info bloomsync.Info
	if everyBit {
		bar := newBar(ctx, "verifying "+p.name, -1)
		defer bar.close()
		info, err = bloomsync.Verify(ctx, p.rdb, p.name, bloomsync.Progress(bar.report))
	} else {
		info, err = bloomsync.Inspect(ctx, p.rdb, p.name)
	}
	if err != nil && len(info.Damage) == 0 {
		return r, p.explain(p.explainMissing(ctx, err))
	}
	r = newReport(p.label, holds{info.IntegerKeys, info.LowerCase}.String(), info.Stats)
	r.Damage = append(r.Damage, info.Damage...)
	r.Redis = &redisReport{
		Mirrored: info.Mirrored, Incomplete: info.Incomplete, Rebuilding: info.Rebuilding, TTLSeconds: info.TTL.Seconds(),
		Shards: info.Shards, ShardsPerNode: info.ShardsPerNode, LogEntries: info.LogEntries, LogBytes: info.LogBytes,
	}
	if scan := info.LastScan; !scan.Ended.IsZero() {
		r.Redis.LastScan = &scanReport{scan.Ended.UTC(), scan.Took.Seconds(), scan.Keys, scan.Failures}
	}
	return r, nil
}

func (r report) state() string {
	var states []string
	for state, applies := range map[string]bool{
		"damaged": len(r.Damage) > 0, "full": r.Full, "over its rate": r.Rate > 1.2*r.TargetRate,
		"incomplete": r.Redis != nil && r.Redis.Incomplete, "rebuilding": r.Redis != nil && r.Redis.Rebuilding,
	} {
		if applies {
			states = append(states, state)
		}
	}
	slices.Sort(states)
	return cmp.Or(strings.Join(states, ", "), "ok")
}

func showSeconds(seconds float64) string {
	if seconds == 0 {
		return "none"
	}
	return time.Duration(seconds * float64(time.Second)).Round(10 * time.Millisecond).String()
}

func (r report) rows() (rows [][]string) {
	add := func(name, format string, args ...any) {
		rows = append(rows, []string{name, fmt.Sprintf(format, args...)})
	}
	add("filter", "%s", r.Filter)
	add("state", "%s", r.state())
	if r.Capacity > 0 {
		add("keys", "about %s (%s), sized for %s", showCount(r.EstimatedKeys), r.Keys, showCount(r.Capacity))
		add("rate", "%s now, target %s", showRate(r.Rate), showRate(r.TargetRate))
		add("size", "%s, %.0f%% of the bits set", showSize(r.Bytes), 100*r.Fill)
		add("hash", "%s", r.Hash)
		add("layers", "%d", r.Layers)
		add("window", "%s", showSeconds(r.WindowSeconds))
	}
	if s := r.Redis; s != nil && r.Capacity > 0 {
		add("TTL", "%s", showSeconds(s.TTLSeconds))
		add("mirrored", "%v", s.Mirrored)
		add("log", "%d entries, %s", s.LogEntries, showSize(s.LogBytes))
		add("shards", "%d", s.Shards)
		for _, node := range slices.Sorted(maps.Keys(s.ShardsPerNode)) {
			add("", "%d on %s", s.ShardsPerNode[node], node)
		}
		if s.LastScan != nil {
			add("last scan", "%v", s.LastScan)
		}
		rows = append(rows, s.Replicas.rows()...)
	}
	const shown = 10
	for _, damage := range r.Damage[:min(shown, len(r.Damage))] {
		add("damage", "%s", strings.TrimPrefix(damage, bloomsync.ErrCorrupt.Error()+": "))
	}
	if len(r.Damage) > shown {
		add("damage", "and %d more; --json lists all", len(r.Damage)-shown)
	}
	return rows
}

// printable quotes text that could upset a terminal or a table.
func printable(text string) string {
	if strings.ContainsFunc(text, func(c rune) bool { return !unicode.IsPrint(c) || c == unicode.ReplacementChar }) {
		return strconv.Quote(text)
	}
	return text
}

func printTable(rows [][]string) error {
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		_, _ = fmt.Fprintln(w, strings.Join(row, "\t")) // Flush has the error
	}
	return w.Flush()
}

func printJSON[T any](value T) error {
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

func examineCommand(cmd *cobra.Command, everyBit bool) *cobra.Command {
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.Args = arguments(1, 1)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		p, err := parsePlace(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		r, err := examine(cmd.Context(), p, everyBit)
		if err != nil {
			return err
		}
		if p.rdb != nil && !everyBit {
			r.Redis.Replicas = callRoll(cmd.Context(), p)
		}
		if *asJSON {
			err = printJSON(r)
		} else {
			err = printTable(r.rows())
		}
		if err == nil && len(r.Damage) > 0 {
			return fmt.Errorf("%s is damaged", p.label)
		}
		return err
	}
	return cmd
}

func infoCommand() *cobra.Command {
	return examineCommand(&cobra.Command{
		Use: "info FILTER", Short: "Describe a filter",
		Long:    "Describe a filter. In Redis it checks the log and each shard's header,\nand asks the live replicas how they are. Damage gives exit status 2.",
		Example: "  bloomsync info redis://localhost/users --json",
	}, false)
}

func verifyCommand() *cobra.Command {
	return examineCommand(&cobra.Command{
		Use: "verify FILTER", Short: "Read all of a filter and check it for damage",
		Long:    "Read all of a filter and check it for damage, which gives exit status 2.",
		Example: "  bloomsync verify backup.bloom",
	}, true)
}

func listCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use: "list URL", Short: "List the filters in Redis",
		Example: "  bloomsync list redis://localhost",
		Args:    arguments(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			reports, err := examineAll(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			if asJSON {
				return printJSON(reports)
			}
			rows := [][]string{{"NAME", "KEYS", "SIZE", "RATE", "TARGET", "TTL", "STATE"}}
			for _, r := range reports {
				rows = append(rows, []string{printable(r.Filter), showCount(r.EstimatedKeys), showSize(r.Bytes), showRate(r.Rate), showRate(r.TargetRate), showSeconds(r.Redis.TTLSeconds), r.state()})
			}
			return printTable(rows)
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func examineAll(ctx context.Context, arg string) ([]report, error) {
	server, err := parseServer(ctx, arg)
	if err != nil {
		return nil, err
	}
	names, err := bloomsync.List(ctx, server.rdb)
	if err != nil {
		return nil, server.explain(err)
	}
	reports := []report{}
	for _, name := range names {
		r, err := examine(ctx, place{label: name, rdb: server.rdb, name: name}, false)
		switch {
		case err == nil:
			reports = append(reports, r)
		case errors.Is(err, bloomsync.ErrVersion):
			say("%q is in a later format", name)
		case !errors.Is(err, bloomsync.ErrNotFound): // it may have just expired
			return nil, err
		}
	}
	return reports, nil
}
