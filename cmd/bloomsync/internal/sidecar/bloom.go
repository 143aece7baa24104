package sidecar

import (
	"context"
	"slices"
	"strconv"

	"github.com/bloomsync/bloomsync"
)

// The BF commands that size and describe a filter. Bounds and error texts are RedisBloom's, since clients match on them.

const (
	maxCapacity  = 1 << 30
	maxRate      = 0.25
	maxExpansion = 32768
)

func parseInteger(arg []byte) (int64, bool) {
	n, err := strconv.ParseInt(string(arg), 10, 64)
	return n, err == nil && strconv.FormatInt(n, 10) == string(arg) // Redis takes no "+1" or "01"
}

// Each setter returns whether arg is a number, and whether that is in range.

func (s *Spec) setRate(arg []byte) (isNumber, inRange bool) {
	rate, err := strconv.ParseFloat(string(arg), 64)
	s.Rate = min(rate, maxRate)
	return err == nil && !is(arg, "nan"), err == nil && rate > 0 && rate < 1
}

func (s *Spec) setCapacity(arg []byte) (isNumber, inRange bool) {
	n, ok := parseInteger(arg)
	s.Capacity = uint64(n)
	return ok, ok && n >= 1 && n <= maxCapacity
}

// setExpansion heeds only 0: a filter that grows chooses its own steps.
func (s *Spec) setExpansion(arg []byte) (isNumber, inRange bool) {
	n, ok := parseInteger(arg)
	s.Fixed = s.Fixed || n == 0
	return ok, ok && n >= 0 && n <= maxExpansion
}

func (c *conn) reserve(args [][]byte) error {
	options := args[3:]
	index := func(word string) int {
		return slices.IndexFunc(options, func(arg []byte) bool { return is(arg, word) })
	}
	spec := Spec{Fixed: index("nonscaling") >= 0}
	if isNumber, inRange := spec.setRate(args[1]); !isNumber {
		return refusal("ERR bad error rate")
	} else if !inRange {
		return refusal("ERR error rate must be in the range (0.000000, 1.000000)")
	}
	if isNumber, inRange := spec.setCapacity(args[2]); !isNumber {
		return refusal("ERR bad capacity")
	} else if !inRange {
		return refusal("ERR capacity must be in the range [1, 1073741824]")
	}
	if at := index("expansion"); at >= 0 {
		if at == len(options)-1 {
			return refusal("ERR no expansion")
		}
		switch isNumber, inRange := spec.setExpansion(options[at+1]); {
		case !isNumber:
			return refusal("ERR bad expansion")
		case spec.Fixed && !is(options[at+1], "0"):
			return refusal("Nonscaling filters cannot expand")
		case !inRange:
			return refusal("ERR expansion must be in the range [0, 32768]")
		}
	}
	err := c.callStore(args[0], func(ctx context.Context) error { return c.create(ctx, string(args[0]), spec) })
	if err == nil {
		c.ok()
	}
	return err
}

func (c *conn) insert(args [][]byte) error {
	spec := c.Default
	create := &spec
	for rest := args[1:]; len(rest) > 0; rest = rest[1:] {
		var (
			set func([]byte) (isNumber, inRange bool)
			bad refusal
		)
		switch option := rest[0]; {
		case is(option, "items") && len(rest) > 1:
			return c.reportArray(c.add(args[0], rest[1:], create))
		case is(option, "items"):
		case is(option, "nocreate"):
			create = nil
		case is(option, "nonscaling"):
			spec.Fixed = true
		case is(option, "error"):
			set, bad = spec.setRate, "Bad error rate"
		case is(option, "capacity"):
			set, bad = spec.setCapacity, "Bad capacity"
		case is(option, "expansion"):
			set, bad = spec.setExpansion, "Bad expansion"
		default:
			return refusal("Unknown argument received")
		}
		if set != nil && len(rest) > 1 {
			if _, inRange := set(rest[1]); !inRange {
				return bad
			}
			rest = rest[1:]
		}
	}
	return errArity
}

func (c *conn) stats(name []byte) (bloomsync.Stats, error) {
	e, err := c.lookUpItems(name, nil, nil) // it tells of a filter that is stale or gone
	if err != nil {
		return bloomsync.Stats{}, err
	}
	return e.Stats(), nil
}

func (c *conn) cardinality(args [][]byte) error {
	stats, err := c.stats(args[0])
	if c.isAbsent(args[0], err) {
		stats, err = bloomsync.Stats{}, nil
	}
	if err == nil {
		c.integer(int64(stats.EstimatedKeys))
	}
	return err
}

func (c *conn) describe(args [][]byte) error {
	stats, err := c.stats(args[0])
	if c.isAbsent(args[0], err) {
		return errNotFound
	} else if err != nil {
		return err
	}
	type field struct {
		option, label string
		value         int64 // negative for none
	}
	fields := []field{
		{"capacity", "Capacity", int64(stats.Capacity)},
		{"size", "Size", int64(stats.Bytes)},
		{"filters", "Number of filters", int64(stats.Layers)},
		{"items", "Number of items inserted", int64(stats.EstimatedKeys)},
		{"expansion", "Expansion rate", 2}, // that of all but small layers
	}
	if stats.Fixed {
		fields[4].value = -1
	}
	if len(args) > 1 {
		if fields = slices.DeleteFunc(fields, func(f field) bool { return !is(args[1], f.option) }); len(fields) == 0 {
			return refusal("Invalid information value")
		}
	}
	labelled := c.resp3 || len(args) == 1
	if labelled {
		c.pairs(len(fields))
	} else {
		c.array(1)
	}
	for _, f := range fields {
		if labelled {
			c.status(f.label)
		}
		if f.value < 0 {
			c.null()
		} else {
			c.integer(f.value)
		}
	}
	return nil
}
