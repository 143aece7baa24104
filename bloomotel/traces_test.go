package bloomotel_test

import (
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/extra/redisotel/v9"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// This is the recipe in docs/observability.md.
func TestPollsCanBeKeptOutOfTraces(t *testing.T) {
	spans, server := tracetest.NewSpanRecorder(), redistest.Start(t)
	processor := sdktrace.WithSpanProcessor(spans)
	rdb := server.Client()
	onlyChildren := sdktrace.NewTracerProvider(processor, sdktrace.WithSampler(sdktrace.ParentBased(sdktrace.NeverSample())))
	expect.OK(t, redisotel.InstrumentTracing(rdb, redisotel.WithTracerProvider(onlyChildren), redisotel.WithDBStatement(false)))

	ctx, startUp := sdktrace.NewTracerProvider(processor).Tracer("test").Start(t.Context(), "start-up")
	r := expect.Must(bloomsync.OpenRemote[string](ctx, rdb, "seen", bloomsync.CreateIfMissing(1000, 0.01)))
	s := expect.Must(bloomsync.Open[string](ctx, rdb, "seen", bloomsync.MaxStaleness(10*time.Millisecond)))
	expect.Must(r.Test(ctx, "key"))
	startUp.End()
	traced, commands := len(spans.Ended()), server.Number("stats", "total_commands_processed")
	for server.Number("stats", "total_commands_processed") < commands+100 {
		time.Sleep(20 * time.Millisecond)
	}
	isRedis := func(span sdktrace.ReadOnlySpan) bool { return span.SpanKind() == trace.SpanKindClient }
	if ended := spans.Ended(); len(ended) != traced || !slices.ContainsFunc(ended, isRedis) {
		t.Errorf("%d spans during the calls, and %d after the polls", traced, len(ended))
	}
	expect.OK(t, s.Close(t.Context()))
}
