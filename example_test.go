package bloomsync_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func ExampleFilter() {
	blocked, err := bloomsync.New[string](1_000_000, 0.01)
	check(err)
	blocked.Add("evil.example")
	fmt.Println(blocked.Test("evil.example"), blocked.Test("go.dev"))
	// Output: true false
}

func ExampleFilter_WriteTo() {
	ids, err := bloomsync.New[int64](1000, 0.001)
	check(err)
	ids.AddBatch([]int64{7, 11, 13})
	var file bytes.Buffer
	_, err = ids.WriteTo(&file)
	check(err)

	loaded, err := bloomsync.Read[int64](&file)
	check(err)
	found := make([]bool, 3)
	loaded.TestBatch([]int64{7, 8, 13}, found)
	fmt.Println(found)
	// Output: [true false true]
}

func ExampleRead_stream() {
	var stream bytes.Buffer
	for _, capacity := range []uint64{100, 200} {
		f, err := bloomsync.New[string](capacity, 0.01)
		check(err)
		_, err = f.WriteTo(&stream)
		check(err)
	}
	for {
		f, err := bloomsync.Read[string](&stream)
		if errors.Is(err, io.EOF) {
			break
		}
		check(err)
		fmt.Println(f.Stats().Capacity)
	}
	// Output:
	// 100
	// 200
}

func ExampleWindow() {
	recent, err := bloomsync.New[string](100_000, 1e-6, bloomsync.Window(10*time.Minute))
	check(err)
	fmt.Println(recent.AddIfNew("message 1"), recent.AddIfNew("message 1"))
	// Output: true false
}

func ExampleRateFor() {
	rate, err := bloomsync.RateFor(2e9, 500e6)
	check(err)
	size, err := bloomsync.SizeFor(2e9, 0.01)
	check(err)
	fmt.Printf("500 MB gives %.0f%%; 1%% takes %.1f GB\n", 100*rate, float64(size)/1e9)
	// Output: 500 MB gives 39%; 1% takes 2.6 GB
}

// The examples below need a server, so TestExamplesWithRedis runs them.

func ExampleSave() {
	ctx, rdb := context.Background(), redis.NewClient(&redis.Options{Addr: redisAddr})
	built, err := bloomsync.New[string](1_000_000, 0.01)
	check(err)
	built.Add("evil.example")
	check(bloomsync.Save(ctx, rdb, "blocked", built, bloomsync.TTL(24*time.Hour)))

	loaded, err := bloomsync.Load[string](ctx, rdb, "blocked")
	check(err)
	fmt.Println(loaded.Test("evil.example")) // true
}

func ExampleShared() {
	ctx, rdb := context.Background(), redis.NewClient(&redis.Options{Addr: redisAddr})
	here, err := bloomsync.Open[string](ctx, rdb, "seen", bloomsync.CreateIfMissing(1_000_000, 0.01))
	check(err)
	there, err := bloomsync.Open[string](ctx, rdb, "seen") // as in another process
	check(err)

	check(here.Add(ctx, "https://go.dev/"))
	check(here.Flush(ctx))
	check(there.Sync(ctx))
	fmt.Println(there.Test("https://go.dev/")) // true <nil>
	check(errors.Join(here.Close(ctx), there.Close(ctx)))
}

func ExampleRemote() {
	ctx, rdb := context.Background(), redis.NewClient(&redis.Options{Addr: redisAddr})
	orders, err := bloomsync.OpenRemote[uint64](ctx, rdb, "orders", bloomsync.CreateIfMissing(1_000_000, 1e-6))
	check(err)
	fmt.Println(orders.AddIfNew(ctx, 1001)) // true <nil>
	check(orders.Close(ctx))
}

func ExampleGuard() {
	ctx, rdb := context.Background(), redis.NewClient(&redis.Options{Addr: redisAddr})
	table := map[int]string{1: "Ann", 2: "Bob"}
	scan := func(_ context.Context, add func(int)) error {
		for id := range table {
			add(id)
		}
		return nil
	}
	ids, err := bloomsync.OpenFrom(ctx, rdb, "users", scan, bloomsync.CreateIfMissing(1_000_000, 0.01))
	check(err)
	users := bloomsync.NewGuard(ids, func(_ context.Context, id int) (string, error) { return table[id], nil })

	check(users.Insert(ctx, 3, func(context.Context) error {
		table[3] = "Cy"
		return nil
	}))
	name, err := users.Get(ctx, 3)
	check(err)
	_, err = users.Get(ctx, 4)
	fmt.Println(name, errors.Is(err, bloomsync.ErrAbsent)) // Cy true
	check(ids.Close(ctx))
}

var redisAddr = "localhost:6379"

func TestExamplesWithRedis(t *testing.T) {
	redisAddr = redistest.Start(t).Addr
	if got := expect.Printed(t, ExampleSave, ExampleShared, ExampleRemote, ExampleGuard); got != "true\ntrue <nil>\ntrue <nil>\nCy true\n" {
		t.Errorf("the examples print %q", got)
	}
}
