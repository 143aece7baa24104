package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/bloomsync/bloomsync"
)

// rollCall is the live replicas of a filter, the most behind first.
type rollCall struct {
	Answered []replicaReport `json:"answered"`
	Silent   int             `json:"silent"`
	Error    string          `json:"error,omitempty"`
}

type replicaReport struct {
	Host       string  `json:"host"`
	PID        int     `json:"pid"`
	LagSeconds float64 `json:"lag_seconds"`
	Backlog    int     `json:"backlog"`
	Stale      bool    `json:"stale"`
}

func callRoll(ctx context.Context, p place) *rollCall {
	replicas, silent, err := bloomsync.Replicas(ctx, p.rdb, p.name)
	roll := &rollCall{Answered: []replicaReport{}, Silent: silent}
	if err != nil {
		roll.Error = redact(err.Error(), nil)
	}
	for _, r := range replicas {
		roll.Answered = append(roll.Answered, replicaReport{r.Host, r.PID, r.Lag.Seconds(), r.Backlog, r.Stale})
	}
	return roll
}

func (roll *rollCall) rows() [][]string {
	switch {
	case roll == nil:
		return nil
	case roll.Error != "":
		return [][]string{{"replicas", "unknown: " + roll.Error}}
	}
	rows := [][]string{{"replicas", fmt.Sprint(len(roll.Answered))}}
	for _, r := range roll.Answered {
		state := ""
		if r.Stale {
			state = ", stale"
		}
		rows = append(rows, []string{"", fmt.Sprintf("%s, process %d: lag %.1f s, %s keys unsent%s", printable(cmp.Or(r.Host, "?")), r.PID, r.LagSeconds, showCount(uint64(max(0, r.Backlog))), state)})
	}
	if roll.Silent > 0 {
		rows = append(rows, []string{"", fmt.Sprintf("and %d that listen but do not answer: frozen, on the first release, or not allowed to publish", roll.Silent)})
	}
	return rows
}
