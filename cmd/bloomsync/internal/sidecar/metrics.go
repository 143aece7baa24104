package sidecar

import (
	"bytes"
	"fmt"
	"net/http"
	"strings"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/metrics"
)

var serverMetrics = []metrics.Metric[*Server]{
	{Name: "serve_clients", Help: "Open connections.", Value: func(s *Server) float64 { return float64(s.clients.Load()) }},
	{Name: "serve_clients_refused_total", Help: "Connections refused at the limit.", Value: func(s *Server) float64 { return float64(s.turnedAway.Load()) }},
	{Name: "serve_commands_total", Help: "Commands run.", Value: func(s *Server) float64 { return float64(s.commands.Load()) }},
	{Name: "serve_errors_total", Help: "Error replies.", Value: func(s *Server) float64 { return float64(s.errors.Load()) }},
	{Name: "serve_filters", Help: "Open filters.", Value: func(s *Server) float64 { return float64(len(s.all())) }},
	{Name: "serve_filter_bytes", Help: "Size of the open filters.", Value: func(s *Server) float64 { return float64(s.bytes.Load()) }},
}

// sample is a snapshot and its labels.
type sample[S any] struct {
	labels string
	of     S
}

var labelEscapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

// Metrics serves Prometheus's text format. With guarded, a request needs the password, by basic authentication.
// The format is written here so that the library's module does not depend on Prometheus's.
func (s *Server) Metrics(guarded bool) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); guarded && !s.isPassword([]byte(password)) {
			w.Header().Set("WWW-Authenticate", `Basic realm="bloomsync"`)
			http.Error(w, "give the server's password", http.StatusUnauthorized)
			return
		}
		var (
			contents []sample[bloomsync.Stats]
			replicas []sample[bloomsync.Status]
			page     bytes.Buffer
			seen     = map[string]bool{}
		)
		for _, e := range s.all() {
			labels := `{filter="` + labelEscapes.Replace(metrics.Label(e.name)) + `"}`
			if seen[labels] { // names that differ only in bytes that are not UTF-8; a repeat would fail the scrape
				continue
			}
			seen[labels], contents = true, append(contents, sample[bloomsync.Stats]{labels, e.Stats()})
			if status, isReplica := e.Status(); isReplica {
				replicas = append(replicas, sample[bloomsync.Status]{labels, status})
			}
		}
		writeMetrics(&page, serverMetrics, []sample[*Server]{{"", s}})
		writeMetrics(&page, metrics.Contents, contents)
		writeMetrics(&page, metrics.Replica, replicas)
		w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
		_, _ = page.WriteTo(w) // the scraper has left
	})
}

func writeMetrics[S any](page *bytes.Buffer, list []metrics.Metric[S], samples []sample[S]) {
	for _, m := range list {
		kind := "gauge"
		if m.IsCounter() {
			kind = "counter"
		}
		fmt.Fprintf(page, "# HELP bloomsync_%[1]s %[2]s\n# TYPE bloomsync_%[1]s %[3]s\n", m.Name, m.Help, kind)
		for _, s := range samples {
			fmt.Fprintf(page, "bloomsync_%s%s %v\n", m.Name, s.labels, m.Value(s.of))
		}
	}
}
