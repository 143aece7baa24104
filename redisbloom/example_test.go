package redisbloom_test

import (
	"context"
	"fmt"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync/redisbloom"
)

func ExampleFilter() {
	ctx, rdb := context.Background(), redis.NewClient(&redis.Options{Addr: "localhost:6379"})
	users, err := redisbloom.Open[string](ctx, rdb, "users") // made with BF.RESERVE or BF.ADD
	if err != nil {
		panic(err)
	}
	defer users.Close()
	if err := users.Add(ctx, "ann"); err != nil {
		panic(err)
	}
	fmt.Println(users.Test("ann"))
}
