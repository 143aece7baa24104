package pipe

import (
	"context"
	"errors"
	"net"
	"regexp"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/internal/fault"
)

// Replies are classified by their error code. The rest of a reply can quote
// users' text, such as the name of an ACL user or a key.

// scriptErrorPrefix is what Redis 6.2 puts before an error that a script has met.
var scriptErrorPrefix = regexp.MustCompile(`^ERR Error running script \(call to f_[0-9a-f]+\): @user_script:\d+: (@user_script: \d+: )?-?`)

type scriptError string

func (scriptError) RedisError()     {}
func (e scriptError) Error() string { return string(e) }

func hasCode(err error, codes ...string) bool {
	reply, isReply := errors.AsType[redis.Error](err)
	if !isReply {
		return false
	}
	inner := scriptError(scriptErrorPrefix.ReplaceAllString(reply.Error(), ""))
	return slices.ContainsFunc(codes, func(code string) bool { return redis.HasErrorPrefix(inner, code+" ") })
}

// IsReply reports whether err is the server's answer, and not a failure to get one.
func IsReply(err error) bool {
	_, is := errors.AsType[redis.Error](err)
	return is
}

// WrongType reports whether a key held another type than the command needs.
func WrongType(err error) bool { return hasCode(err, "WRONGTYPE") }

func isSlotMoving(err error) bool {
	return hasCode(err, "TRYAGAIN", "MOVED", "ASK") || errors.Is(err, errDemoted)
}

func isReadOnly(err error) bool { return hasCode(err, "READONLY") }

func isUnavailable(err error) bool {
	return hasCode(err, "LOADING", "BUSY", "CLUSTERDOWN", "MASTERDOWN")
}

// WritesDisabled reports whether the server serves reads but for now refuses writes. A script is refused at its first write.
func WritesDisabled(err error) bool { return hasCode(err, "OOM", "MISCONF", "NOREPLICAS") }

// NotExecuted reports whether the attempt that ended with err certainly changed nothing.
func NotExecuted(err error) bool {
	if network, is := errors.AsType[*net.OpError](err); is {
		return network.Op == "dial"
	}
	return WritesDisabled(err) || isUnavailable(err) || isReadOnly(err) || isSlotMoving(err) || hasCode(err, "NOSCRIPT") || redis.IsMaxClientsError(err)
}

// Refusal reports whether the server has answered that it will not serve this
// client, as it does for a wrong password. Anything else can pass by itself.
func Refusal(err error) bool {
	return IsReply(err) && !isUnavailable(err) && !WritesDisabled(err) && !isSlotMoving(err) && !redis.IsMaxClientsError(err)
}

// Outage reports whether err keeps other clients from reading too, as far as this
// one can tell. A server that only refuses writes, as under maxmemory, does not.
func Outage(err error) bool {
	return !IsReply(err) || isSlotMoving(err) || isReadOnly(err) || isUnavailable(err)
}

// Classify makes an error of go-redis match ErrTryAgain, ErrRefused or, for a closed client, ErrInvalid.
func Classify(ctx context.Context, err error) error {
	switch {
	case ctx.Err() != nil && errors.Is(err, context.Cause(ctx)):
		return err
	case errors.Is(err, redis.ErrClosed):
		return fault.Also(err, fault.ErrInvalid)
	case Refusal(err) && !Outage(err):
		return fault.Also(err, fault.ErrRefused)
	}
	return fault.Also(err, fault.ErrTryAgain)
}
