package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"regexp"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"
)

const (
	passwordVariable         = "BLOOMSYNC_PASSWORD"
	sentinelPasswordVariable = "BLOOMSYNC_SENTINEL_PASSWORD"
)

// place is where a filter is: a file, or a name in Redis. Its client lasts
// until the process ends.
type place struct {
	label  string // with no password
	path   string
	rdb    redis.UniversalClient // nil for a file
	server string                // the URL's host and port; empty for a file
	name   string
}

var (
	looksLikeURL = regexp.MustCompile(`^(?i:rediss?:|[a-z][a-z0-9+.-]+://)`)
	// A user and password, or a host and port, with nothing before them.
	lacksScheme = regexp.MustCompile(`^[^/\\]*:[^\\]*@|^([^/]*@)?[\w.-]+:\d+/`)
	// A server without AUTH repeats the password in its error.
	echoedArguments = regexp.MustCompile(`, with args beginning with:.*`)
	secrets         = regexp.MustCompile(`(?is)^[^:]*:/*(.+)@|password=([^&]+)`)
)

// redact removes from message whatever in args could be a password, however
// badly its URL is typed.
func redact(message string, args []string) string {
	message = echoedArguments.ReplaceAllString(message, "")
	for _, arg := range args {
		if !strings.Contains(strings.ToLower(arg), "redis") && !strings.Contains(arg, "://") && !lacksScheme.MatchString(arg) {
			continue
		}
		for _, found := range secrets.FindAllStringSubmatch(arg, -1) {
			before, secret, after := "", found[1], "@"
			if secret == "" {
				before, secret, after = "=", found[2], ""
			}
			quoted := strconv.Quote(secret)
			for _, form := range []string{secret, quoted[1 : len(quoted)-1]} {
				message = strings.ReplaceAll(message, before+form+after, before+"***"+after)
			}
		}
	}
	return message
}

// isURL is also true of one whose scheme is left out, unless a file or folder has that name.
func isURL(arg string) bool {
	first, _, _ := strings.Cut(arg, "/")
	_, err := os.Lstat(first)
	return looksLikeURL.MatchString(arg) || lacksScheme.MatchString(arg) && err != nil
}

func parsePlace(ctx context.Context, arg string) (place, error) {
	if !isURL(arg) {
		if arg == "" || arg == "-" {
			return place{}, fmt.Errorf("a FILTER is a path or a URL, not %q", arg)
		}
		return place{label: arg, path: arg}, nil
	}
	return parseRedis(ctx, arg, withName)
}

// parseServer takes a URL without a filter's name.
func parseServer(ctx context.Context, arg string) (place, error) {
	return parseRedis(ctx, arg, withoutName)
}

// naming says whether a URL must end in a filter's name.
type naming int

const (
	withName naming = iota
	withoutName
	eitherWay
)

func parseRedis(ctx context.Context, arg string, want naming) (place, error) {
	u, err := parseURL(arg)
	if err != nil {
		return place{}, err
	}
	p, name := place{label: u.Scheme + "://" + u.Host + u.EscapedPath(), server: u.Host}, strings.TrimPrefix(u.EscapedPath(), "/")
	db, rest, _ := strings.Cut(name, "/")
	u.Path, u.RawPath = "", ""
	if _, err := strconv.ParseUint(db, 10, 31); err == nil {
		u.Path, name = "/"+db, rest
	}
	switch p.name, _ = url.PathUnescape(name); { // url.Parse has checked the escapes
	case want == withName && p.name == "":
		return p, fmt.Errorf("%s names no filter; write redis://HOST:PORT/NAME or redis://HOST:PORT/DB/NAME", p.label)
	case want == withoutName && p.name != "":
		return p, fmt.Errorf("%s names a filter, and this command takes only a server", p.label)
	}
	p.rdb, err = connect(ctx, u)
	return p, p.explain(err)
}

// parseURL never passes on the errors of url.Parse, which quote the password.
func parseURL(arg string) (*url.URL, error) {
	u, err := url.Parse(arg)
	// An @ after the host means that a password with a / or ? has been cut in two.
	if err != nil || u.Host == "" || strings.Contains(arg, "#") || strings.Contains(u.EscapedPath()+u.RawQuery, "@") {
		return nil, errors.New("the URL is not of the form redis://[USER[:PASSWORD]@]HOST[:PORT][/DB]/NAME; percent-encode any / ? # @ % in its parts")
	}
	if u.Scheme != "redis" && u.Scheme != "rediss" {
		return nil, fmt.Errorf("a URL must start with redis:// or rediss://, not %s://", u.Scheme)
	}
	return u, nil
}

func connect(ctx context.Context, u *url.URL) (redis.UniversalClient, error) {
	password, query := os.Getenv(passwordVariable), u.Query()
	if query.Has("master_name") {
		// go-redis would give the URL's user to the sentinels; here it always means the data.
		user := u.User
		u.User = nil
		options, err := redis.ParseFailoverURL(u.String())
		if err != nil {
			return nil, err
		}
		inURL, _ := user.Password()
		options.Username, options.Password = cmp.Or(user.Username(), options.Username), cmp.Or(inURL, options.Password, password)
		options.SentinelPassword = os.Getenv(sentinelPasswordVariable)
		rdb := redis.NewFailoverClient(options)
		return rdb, rdb.Ping(ctx).Err()
	}
	if !query.Has("addr") {
		options, err := redis.ParseURL(u.String())
		if err != nil {
			return nil, err
		}
		options.Password = cmp.Or(options.Password, password)
		rdb := redis.NewClient(options)
		if err := rdb.Ping(ctx).Err(); err != nil || rdb.ClusterSlots(ctx).Err() != nil { //nolint:staticcheck // Redis 6.2 has no CLUSTER SHARDS
			return rdb, err
		}
		_ = rdb.Close() // it has only asked what the server is
	}
	if u.Path != "" && u.Path != "/0" {
		return nil, errors.New("a Cluster has only database 0")
	}
	options, err := redis.ParseClusterURL(u.String())
	if err != nil {
		return nil, err
	}
	options.Password = cmp.Or(options.Password, password)
	rdb := redis.NewClusterClient(options)
	return rdb, rdb.Ping(ctx).Err()
}

// explain says which filter err is about.
func (p place) explain(err error) error {
	if _, named := errors.AsType[*os.PathError](err); err == nil || named {
		return err
	}
	if redis.HasErrorPrefix(err, "NOAUTH") {
		return fmt.Errorf("%s needs a password; set %s", p.label, passwordVariable)
	}
	return fmt.Errorf("%s: %w", p.label, err)
}
