package store

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/pipe"
)

// A roll call asks replicas how they are, and so costs nothing while nobody asks.
// It rings the bell with "roll:DB:ID", and each client that listens answers once,
// on the channel of the bell and that text, with its replicas in that database.

const rollPrefix = "roll:"

// Presence is one replica's answer.
type Presence struct {
	Host    string        `json:"host"`
	PID     int           `json:"pid"`
	Lag     time.Duration `json:"lag"`
	Backlog int           `json:"backlog"`
	Stale   bool          `json:"stale"`
}

// IsRollCall reports whether a message on the bell is one, and for which database.
func IsRollCall(message string) (db int, ok bool) {
	rest, isCall := strings.CutPrefix(message, rollPrefix)
	number, _, _ := strings.Cut(rest, ":")
	db, err := strconv.Atoi(number)
	return db, isCall && err == nil
}

// AnswerRoll fails in silence: the caller counts those who do not answer.
func (f *Filter) AnswerRoll(ctx context.Context, call string, replicas []Presence) {
	host, _ := os.Hostname()
	for i := range replicas {
		replicas[i].Host, replicas[i].PID = host, os.Getpid()
	}
	answer, _ := json.Marshal(replicas)
	f.Client.Do(ctx, "publish", f.Bell()+":"+call, answer)
}

// CallRoll returns the answers, and the number of listeners that have given none.
func (f *Filter) CallRoll(ctx context.Context) (replicas []Presence, silent int, err error) {
	const patience, afterLastKnown = time.Second, 250 * time.Millisecond
	call := fmt.Sprintf("%s%d:%s", rollPrefix, f.Client.DB, NewID())
	var (
		answered []Presence
		missing  int
	)
	err = pipe.Interruptibly(ctx, func() error {
		answers := f.Client.Universal().Subscribe(ctx, f.Bell()+":"+call)
		defer func() { _ = answers.Close() }()
		if _, err := answers.ReceiveTimeout(ctx, 3*patience); err != nil {
			return pipe.Classify(ctx, err)
		}
		listeners, err := f.Client.Do(ctx, "publish", f.Bell(), call).Int()
		for began := time.Now(); err == nil; {
			wait := patience
			if missing = listeners; listeners <= 0 && f.Client.Cluster == nil {
				break
			} else if listeners <= 0 { // a Cluster counts the listeners of one node
				wait = afterLastKnown
			}
			var reply any
			if reply, err = answers.ReceiveTimeout(ctx, max(time.Millisecond, wait-time.Since(began))); errors.Is(err, os.ErrDeadlineExceeded) {
				return nil
			} else if message, ok := reply.(*redis.Message); ok {
				var some []Presence
				_ = json.Unmarshal([]byte(message.Payload), &some) // anyone can publish anything
				answered, listeners = append(answered, some...), listeners-1
			}
		}
		return err
	})
	if err != nil {
		return nil, 0, err
	}
	return answered, max(0, missing), nil
}
