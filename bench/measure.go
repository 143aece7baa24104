package main

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// check panics, so that deferred calls stop the servers.
func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// timed returns the nanoseconds that run takes for each of n items.
func timed(n int, run func()) float64 {
	start := time.Now()
	run()
	return float64(time.Since(start)) / float64(n)
}

func median(samples []float64) float64 { return percentile(samples, 0.5) }

func percentile(samples []float64, p float64) float64 {
	return slices.Sorted(slices.Values(samples))[int(p*float64(len(samples)))]
}

// race returns the median of each measurement. It takes them in turn, so that
// a noisy moment hits all alike.
func race(measurements ...func() float64) []float64 {
	samples := make([][]float64, len(measurements))
	for range *rounds {
		for i, measure := range measurements {
			samples[i] = append(samples[i], measure())
		}
	}
	medians := make([]float64, len(samples))
	for i := range samples {
		medians[i] = median(samples[i])
	}
	return medians
}

func table(title string, columns ...string) {
	fmt.Printf("\n%s\n\n", title)
	row(columns...)
	fmt.Println(strings.Repeat("|---", len(columns)) + "|")
}

func row(cells ...string) { fmt.Printf("| %s |\n", strings.Join(cells, " | ")) }

// figure prints three significant digits, or all digits of a large number.
func figure(x float64) string {
	if x >= 100 {
		return fmt.Sprintf("%.0f", x)
	}
	return fmt.Sprintf("%.3g", x)
}

func times(x float64) string { return figure(x) + "×" }

func percent(x float64) string { return fmt.Sprintf("%.3g%%", 100*x) }

func count(found []bool) (n int) {
	for _, f := range found {
		if f {
			n++
		}
	}
	return n
}
