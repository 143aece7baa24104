// Command quickstart builds a filter, saves it, loads it as a second instance
// would, queries it, and then shares a key between two live replicas.
//
//	go run ./examples/quickstart [LIST] [redis://HOST:PORT]
//
// LIST has one key a line; without it a million URLs are made up. Without a
// Redis URL the snapshot goes through a file, and the replicas use miniredis, a
// stand-in for Redis that runs inside this process.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/bloomsync/bloomsync"
)

const rate = 0.01

func main() {
	log.SetFlags(0)
	if err := run(context.Background(), os.Stdout, os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, out io.Writer, args []string) error {
	var list, url string
	for _, arg := range args {
		switch {
		case strings.Contains(arg, "://"):
			url = arg
		case list == "" && !strings.HasPrefix(arg, "-"):
			list = arg
		default:
			return errors.New("usage: quickstart [LIST] [redis://HOST:PORT]")
		}
	}
	keys, err := readKeys(list)
	if err != nil {
		return err
	}
	say := log.New(out, "", 0).Printf

	start := time.Now()
	built, err := bloomsync.New[string](uint64(len(keys)), rate)
	if err != nil {
		return err
	}
	built.AddBatch(keys)
	size := float64(built.Stats().Bytes)
	say("Built a filter of %d keys in %v: %.0f kB, %.1f bits a key.", len(keys), since(start), size/1000, 8*size/float64(len(keys)))

	if url == "" {
		if err := throughFile(say, built, keys); err != nil {
			return err
		}
		return onMiniredis(ctx, say)
	}
	options, err := redis.ParseURL(url)
	if err != nil {
		return errors.New("the Redis URL is not of the form redis://[USER:PASSWORD@]HOST:PORT[/DB]") // err would quote the password
	}
	rdb := redis.NewClient(options)
	return errors.Join(throughRedis(ctx, say, rdb, built, keys), rdb.Close())
}

type printf = func(format string, args ...any)

func since(start time.Time) time.Duration { return time.Since(start).Round(10 * time.Microsecond) }

func readKeys(path string) ([]string, error) {
	if path == "" {
		keys := make([]string, 1_000_000)
		for i := range keys {
			keys[i] = fmt.Sprintf("https://example.com/item/%d", i)
		}
		return keys, nil
	}
	data, err := os.ReadFile(path)
	if err == nil {
		data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	}
	keys := strings.FieldsFunc(string(data), func(c rune) bool { return c == '\n' || c == '\r' })
	if err == nil && len(keys) == 0 {
		err = fmt.Errorf("%s has no keys", path)
	}
	return keys, err
}

func throughFile(say printf, built *bloomsync.Filter[string], keys []string) (err error) {
	file, err := os.CreateTemp("", "quickstart-*.bloom")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close(), os.Remove(file.Name())) }()
	start := time.Now()
	size, err := built.WriteTo(file)
	if err != nil {
		return err
	}
	loaded, err := bloomsync.Read[string](io.NewSectionReader(file, 0, size))
	if err != nil {
		return err
	}
	say("Saved it to a file and read it into a second instance in %v.", since(start))
	return query(say, loaded, keys)
}

func throughRedis(ctx context.Context, say printf, rdb *redis.Client, built *bloomsync.Filter[string], keys []string) error {
	name, start := "quickstart-"+rand.Text(), time.Now()
	if err := bloomsync.Save(ctx, rdb, name, built, bloomsync.TTL(time.Minute)); err != nil {
		return err
	}
	loaded, err := bloomsync.Load[string](ctx, rdb, name)
	if err != nil {
		return err
	}
	say("Saved it to Redis, for a minute, and loaded it into a second instance in %v.", since(start))
	if err := query(say, loaded, keys); err != nil {
		return err
	}
	return twoReplicas(ctx, say, rdb, name)
}

func onMiniredis(ctx context.Context, say printf) error {
	server, err := miniredis.Run()
	if err != nil {
		return err
	}
	defer server.Close()
	say("With no Redis URL, the rest runs on miniredis in this process.")
	rdb := redis.NewClient(&redis.Options{Addr: server.Addr()})
	return errors.Join(twoReplicas(ctx, say, rdb, "quickstart", bloomsync.CreateIfMissing(10_000, rate)), rdb.Close())
}

func twoReplicas(ctx context.Context, say printf, rdb *redis.Client, name string, opts ...bloomsync.OpenOption) error {
	a, err := bloomsync.Open[string](ctx, rdb, name, opts...)
	if err != nil {
		return err
	}
	b, err := bloomsync.Open[string](ctx, rdb, name)
	if err != nil {
		return errors.Join(err, a.Close(ctx))
	}
	return errors.Join(watchKeyTravel(ctx, say, a, b), a.Close(ctx), b.Close(ctx))
}

func query(say printf, f *bloomsync.Filter[string], keys []string) error {
	found := make([]bool, max(len(keys), 1_000_000))
	if f.TestBatch(keys, found); slices.Contains(found[:len(keys)], false) {
		return errors.New("the second instance lacks a key")
	}
	absent := make([]string, len(found))
	for i := range absent {
		absent[i] = fmt.Sprint("absent\n", i) // no line has a line break
	}
	start, falsePositives := time.Now(), 0
	for i, key := range absent {
		found[i] = f.Test(key)
	}
	single, start := time.Since(start), time.Now()
	f.TestBatch(absent, found)
	batched := time.Since(start)
	for _, present := range found {
		if present {
			falsePositives++
		}
	}
	n := float64(len(absent))
	say("It has every key. Of %d absent keys %.2f%% test true; %v%% was asked for.", len(absent), 100*float64(falsePositives)/n, 100*rate)
	say("A lookup takes %.1f ns, or %.1f ns in a batch.", float64(single)/n, float64(batched)/n)
	return nil
}

func watchKeyTravel(ctx context.Context, say printf, a, b *bloomsync.Shared[string]) (err error) {
	var key string
	for present := true; present && err == nil; present, err = b.Test(key) {
		key = rand.Text()
	}
	start := time.Now()
	err = errors.Join(err, a.Add(ctx, key))
	for present := false; !present && err == nil; present, err = b.Test(key) {
		if time.Sleep(50 * time.Microsecond); time.Since(start) > 10*time.Second {
			return errors.Join(errors.New("the key has not arrived"), a.Status().LastError)
		}
	}
	if err == nil {
		say("Opened two live replicas. A key added to one appeared in the other after %v.", since(start))
	}
	return err
}
