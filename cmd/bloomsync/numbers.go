package main

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
)

// A comma must start a group of three digits: "1,5" is a decimal to many people.
var quantity = regexp.MustCompile(`^((?:[1-9]\d{0,2}(?:,\d{3})+|\d[\d_]*)(?:\.\d+)?(?:[eE][-+]?\d+)?|\.\d+) ?([a-zA-Z%]*)$`)

// parseQuantity reads a number and one of units, which are in lower case.
func parseQuantity(text string, units map[string]float64) (float64, bool) {
	parts := quantity.FindStringSubmatch(strings.TrimSpace(text))
	if parts == nil {
		return 0, false
	}
	number, err := strconv.ParseFloat(strings.NewReplacer(",", "", "_", "").Replace(parts[1]), 64)
	unit, known := units[strings.ToLower(parts[2])]
	return number * unit, err == nil && known
}

// The flag types below are zero until they are given.

type countFlag uint64

func (c *countFlag) Set(text string) error {
	n, ok := parseQuantity(text, map[string]float64{"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "b": 1e9})
	// "2.000" is two thousand to many people.
	if !ok || n < 1 || n > 1<<62 || math.Abs(n-math.Round(n)) > 1e-6 || strings.HasSuffix(text, ".000") {
		return errors.New("want a whole number of keys such as 2000000, 2,000,000, 2e6 or 2M")
	}
	*c = countFlag(math.Round(n))
	return nil
}

func (c *countFlag) String() string { return strconv.FormatUint(uint64(*c), 10) }
func (*countFlag) Type() string     { return "N" }

type rateFlag float64

func (r *rateFlag) Set(text string) error {
	n, ok := parseQuantity(text, map[string]float64{"": 1, "%": 1})
	if strings.HasSuffix(strings.TrimSpace(text), "%") {
		n /= 100
	}
	if !ok || n <= 0 || n >= 1 {
		return errors.New("want a rate between 0 and 1 such as 0.01, 1% or 1e-9")
	}
	*r = rateFlag(n)
	return nil
}

func (r *rateFlag) String() string { return strconv.FormatFloat(float64(*r), 'g', -1, 64) }
func (*rateFlag) Type() string     { return "R" }

type sizeFlag uint64

func (s *sizeFlag) Set(text string) error {
	units := map[string]float64{"": 1, "b": 1}
	for i, prefix := range []string{"k", "m", "g", "t"} {
		units[prefix], units[prefix+"b"], units[prefix+"ib"] = math.Pow(1000, float64(i+1)), math.Pow(1000, float64(i+1)), math.Pow(1024, float64(i+1))
	}
	n, ok := parseQuantity(text, units)
	if !ok || n < 1 || n > 1<<62 {
		return errors.New("want a size such as 500MB, 1.5GB or 2GiB")
	}
	*s = sizeFlag(n)
	return nil
}

func (s *sizeFlag) String() string { return strconv.FormatUint(uint64(*s), 10) }
func (*sizeFlag) Type() string     { return "SIZE" }

// durationFlag is a time.Duration that can also be given in days.
type durationFlag time.Duration

func (d *durationFlag) Set(text string) error {
	length, err := time.ParseDuration(strings.TrimSpace(text))
	if days, ok := parseQuantity(text, map[string]float64{"d": 1}); ok && days < 100_000 {
		length = time.Duration(days * float64(24*time.Hour))
	} else if err != nil {
		return errors.New("want a time such as 90s, 24h or 7d")
	}
	*d = durationFlag(length)
	return nil
}

func (d *durationFlag) String() string {
	if *d == 0 {
		return ""
	}
	return time.Duration(*d).String()
}

func (*durationFlag) Type() string { return "duration" }

func showCount(n uint64) string { return humanize.Comma(int64(n)) }

func showSize(bytes uint64) string { return humanize.SIWithDigits(float64(bytes), 2, "B") }

func showRate(rate float64) string {
	if rate > 0 && rate < 1e-5 {
		return fmt.Sprintf("%.2g", rate)
	}
	return fmt.Sprintf("%.3g%%", 100*rate)
}
