package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
)

const group = "shipping"

func shipmentsOf(stream string) string { return stream + ":shipments" }

// work handles messages until it is killed, or Redis fails.
func work(ctx context.Context, rdb *redis.Client, stream, stuckAt string) error {
	// A false positive is an order that never ships, so the rate is tight.
	shipped, err := bloomsync.Open[string](ctx, rdb, stream, bloomsync.CreateIfMissing(100_000, 1e-9), bloomsync.TTL(2*time.Minute))
	if err != nil {
		return err
	}
	ship := func(ctx context.Context, order string) error {
		if order == stuckAt {
			fmt.Println("stuck in order", order)
			<-ctx.Done()
			return ctx.Err()
		}
		return rdb.RPush(ctx, shipmentsOf(stream), order).Err()
	}
	for consumer := strconv.Itoa(os.Getpid()); ; {
		messages, err := receive(ctx, rdb, stream, consumer)
		if err != nil {
			return errors.Join(err, shipped.Close(ctx))
		}
		for _, m := range messages {
			order, _ := m.Values["order"].(string)
			_, err := shipped.Once(ctx, order, func(ctx context.Context) error { return ship(ctx, order) })
			if err == nil {
				err = rdb.XAck(ctx, stream, group, m.ID).Err()
			}
			if err != nil {
				log.Printf("order %s will be delivered again: %v", order, err)
			}
		}
	}
}

// receive returns messages that another consumer has left unacknowledged for a second, or else new ones.
func receive(ctx context.Context, rdb *redis.Client, stream, consumer string) ([]redis.XMessage, error) {
	left, _, err := rdb.XAutoClaim(ctx, &redis.XAutoClaimArgs{Stream: stream, Group: group, Consumer: consumer, MinIdle: time.Second, Start: "0", Count: 10}).Result()
	if err != nil || len(left) > 0 {
		return left, err
	}
	streams, err := rdb.XReadGroup(ctx, &redis.XReadGroupArgs{Streams: []string{stream, ">"}, Group: group, Consumer: consumer, Count: 10, Block: 200 * time.Millisecond}).Result()
	if errors.Is(err, redis.Nil) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return streams[0].Messages, nil
}
