package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/bloomsync/bloomsync"
)

const defaultRate = 0.01

func planCommand() *cobra.Command {
	var (
		capacity countFlag
		rate     = rateFlag(defaultRate)
		memory   sizeFlag
	)
	cmd := &cobra.Command{
		Use:   "plan --capacity N [--rate R] [--memory SIZE]",
		Short: "Work out the size for a rate, or the rate for a size",
		Example: `  bloomsync plan --capacity 2e9 --rate 1%
  bloomsync plan --capacity 2,000,000,000 --memory 500MB`,
		Args: arguments(0, 0),
		RunE: func(*cobra.Command, []string) error {
			if capacity == 0 {
				return errors.New("--capacity is needed")
			}
			return plan(uint64(capacity), float64(rate), uint64(memory))
		},
	}
	cmd.Flags().VarP(&capacity, "capacity", "n", "number of keys")
	cmd.Flags().VarP(&rate, "rate", "r", "false positive rate")
	cmd.Flags().VarP(&memory, "memory", "m", "memory to fit in")
	return cmd
}

func plan(capacity uint64, rate float64, memory uint64) error {
	sized := func(bytes uint64) string {
		return fmt.Sprintf("%s (%.3g bits a key)", showSize(bytes), 8*float64(bytes)/float64(capacity))
	}
	if memory > 0 {
		best, err := bloomsync.RateFor(capacity, memory)
		if err != nil {
			return err
		}
		if _, err := fmt.Printf("%s keys in %s give a false positive rate of %s\n", showCount(capacity), sized(memory), showRate(best)); err != nil {
			return err
		}
	}
	bytes, err := bloomsync.SizeFor(capacity, rate)
	if err == nil {
		_, err = fmt.Printf("%s keys at a rate of %s need %s\n", showCount(capacity), showRate(rate), sized(bytes))
	}
	return err
}
