package pipe

import (
	"context"
	_ "embed"
	"errors"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
)

// BitFunctions is Lua source for scripts that change the bits of a string.
//
//go:embed bits.lua
var BitFunctions string

var comments = regexp.MustCompile(`(?m)^\s*(--.*)?`)

// Script joins Lua sources, less their comment lines and indentation.
func Script(sources ...string) *redis.Script {
	return redis.NewScript(comments.ReplaceAllString(strings.Join(sources, "\n"), ""))
}

// Batch is one attempt at a pipeline.
type Batch struct {
	redis.Pipeliner
	ctx        context.Context
	client     Client
	withSource bool
	once       bool // it has a command that must not be repeated
}

// Script queues a script.
func (b *Batch) Script(s *redis.Script, keys []string, args ...any) *redis.Cmd {
	if b.withSource {
		return s.Eval(b.ctx, b.Pipeliner, keys, args...)
	}
	return s.EvalSha(b.ctx, b.Pipeliner, keys, args...)
}

// unrepeatable keeps go-redis from sending a command again after a lost reply.
type unrepeatable struct{ *redis.Cmd }

func (unrepeatable) NoRetry() bool { return true }

// ScriptOnce queues a script whose answer would be wrong the second time. A
// lost reply is then an error.
func (b *Batch) ScriptOnce(s *redis.Script, keys []string, args ...any) *redis.Cmd {
	b.once = true
	unsent := Batch{Pipeliner: b.client.rdb.Pipeline(), ctx: b.ctx, withSource: b.withSource}
	cmd := unsent.Script(s, keys, args...)
	_ = b.Process(b.ctx, unrepeatable{cmd}) // a pipeline only queues
	return cmd
}

// RangeSlack is the room that ReadRange needs past the payload, for a CRLF.
const RangeSlack = 2

// ReadRange queues a GETRANGE that is read straight into buf.
func (b *Batch) ReadRange(key string, start int64, buf []byte) *redis.ZeroCopyStringCmd {
	cmd := redis.NewZeroCopyStringCmd(b.ctx, buf, "getrange", key, start, start+int64(len(buf)-RangeSlack-1))
	_ = b.Process(b.ctx, cmd) // a pipeline only queues
	return cmd
}

// Run sends the pipeline that build queues. It may build and send it again, as
// go-redis itself may, so its commands must be safe to repeat. Nil replies and
// WRONGTYPE errors, and a refusal of INFO, are left for the caller to find in their commands.
//
// Run returns as soon as ctx ends, with an error that [Abandoned] recognizes.
// go-redis may then still be using the commands and their arguments.
func (c Client) Run(ctx context.Context, build func(*Batch)) error { return c.run(ctx, build, false) }

// Read is Run for replies that can decide a "no": they come from masters, or
// it fails. Each command must have a key.
func (c Client) Read(ctx context.Context, build func(*Batch)) error { return c.run(ctx, build, true) }

// migrationPatience is how long a command waits for its slot to finish moving.
const migrationPatience = 10 * time.Second

var errDemoted = errors.New("bloomsync: a master of the Cluster has become a replica")

func (c Client) run(ctx context.Context, build func(*Batch), onMasters bool) error {
	withSource, reconnects, start := false, 0, time.Now()
	for pause := time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		b := &Batch{Pipeliner: c.rdb.Pipeline(), ctx: ctx, client: c, withSource: withSource}
		build(b)
		// go-redis repeats neither zero-copy reads nor what is sent to a single node.
		ownRetries := onMasters && (c.Cluster != nil && c.Cluster.Options().ReadOnly && !b.once || b.Len() > 0 && isZeroCopy(b.Cmds()[0]))
		err := Interruptibly(ctx, func() error {
			if onMasters {
				return c.execOnMasters(ctx, b.Pipeliner)
			}
			return exec(ctx, b.Pipeliner)
		})
		switch {
		case err == nil || Abandoned(err):
			return err
		case !withSource && redis.HasErrorPrefix(err, "NOSCRIPT"):
			withSource = true
			continue
		case isSlotMoving(err) && time.Since(start) < migrationPatience:
		case ownRetries && !IsReply(err) && !errors.Is(err, os.ErrDeadlineExceeded) && reconnects < 2:
			reconnects++
		default:
			return Classify(ctx, err)
		}
		Sleep(ctx, pause)
	}
}

func isZeroCopy(cmd redis.Cmder) bool {
	_, is := cmd.(*redis.ZeroCopyStringCmd)
	return is
}

// abandoned is the cause of a context that has ended while a call was in flight.
type abandoned struct{ error }

func (a abandoned) Unwrap() error { return a.error }

// Abandoned reports whether err has left commands in flight, whose results must not be read.
func Abandoned(err error) bool {
	_, is := errors.AsType[abandoned](err)
	return is
}

type uninterrupted struct{ context.Context }

// Uninterrupted returns ctx for work that nobody waits for. Its end stops retries,
// but not a command in flight, which spares each round trip a goroutine.
func Uninterrupted(ctx context.Context) context.Context { return uninterrupted{ctx} }

// Interruptibly runs call, and stops waiting for it when ctx ends. go-redis
// never interrupts a read for a cancellation, and by default not for a deadline.
func Interruptibly(ctx context.Context, call func() error) error {
	if _, is := ctx.(uninterrupted); is || ctx.Done() == nil {
		return call()
	}
	result := make(chan error, 1)
	go func() { result <- call() }()
	select {
	case err := <-result:
		if err != nil && ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return err
	case <-ctx.Done():
		return abandoned{context.Cause(ctx)}
	}
}

func exec(ctx context.Context, p redis.Pipeliner) error { return firstFailure(p.Exec(ctx)) }

func firstFailure(cmds []redis.Cmder, overall error) error {
	expected := func(err error) bool { return err == nil || errors.Is(err, redis.Nil) || WrongType(err) }
	for _, cmd := range cmds {
		switch err := cmd.Err(); {
		case expected(err):
		case cmd.Name() != "info" || !Refusal(err): // not every ACL or service allows INFO
			return err
		case errors.Is(overall, err):
			overall = nil
		}
	}
	if expected(overall) {
		return nil
	}
	return overall
}

// Eval runs one script as Run does.
func (c Client) Eval(ctx context.Context, s *redis.Script, keys []string, args ...any) *redis.Cmd {
	return c.one(ctx, func(b *Batch) *redis.Cmd { return b.Script(s, keys, args...) })
}

// Do runs one command as Run does.
func (c Client) Do(ctx context.Context, args ...any) *redis.Cmd {
	return c.one(ctx, func(b *Batch) *redis.Cmd { return b.Do(ctx, args...) })
}

func (c Client) one(ctx context.Context, queue func(*Batch) *redis.Cmd) (cmd *redis.Cmd) {
	if err := c.Run(ctx, func(b *Batch) { cmd = queue(b) }); err != nil {
		cmd = redis.NewCmd(ctx)
		cmd.SetErr(err)
	}
	return cmd
}
