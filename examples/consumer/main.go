// Command consumer handles the orders in a Redis Stream, of which many were sent
// twice. It starts two worker processes, and kills the first in the middle of an
// order. The second takes that order over, and every order is shipped once.
//
//	go run ./examples/consumer [-redis localhost:6379]
//
// With AddIfNew in place of Once, the dead worker's order would count as seen, and never ship.
package main

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
)

const orders = 200

func main() {
	addr := flag.String("redis", "localhost:6379", "address of Redis")
	stream := flag.String("stream", "", "be a worker on this stream")
	stuckAt := flag.String("stuck-at", "", "as a worker, hang in the middle of this order")
	flag.Parse()
	rdb := redis.NewClient(&redis.Options{Addr: *addr})
	if *stream != "" {
		log.Fatal(work(context.Background(), rdb, *stream, *stuckAt))
	}
	shipments, err := demonstrate(context.Background(), rdb)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%d orders were each sent twice, a worker was killed, and there were %d shipments.\n", orders, len(shipments))
}

// demonstrate returns the orders that were shipped.
func demonstrate(ctx context.Context, rdb *redis.Client) (shipments []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute) // its end kills the workers
	defer cancel()
	stream := "orders-" + rand.Text()
	_, err = rdb.Pipelined(ctx, func(p redis.Pipeliner) error {
		p.XGroupCreateMkStream(ctx, stream, group, "0")
		for i := range 2 * orders {
			p.XAdd(ctx, &redis.XAddArgs{Stream: stream, Values: []string{"order", strconv.Itoa(i % orders)}})
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	defer rdb.Del(ctx, stream, shipmentsOf(stream))
	worker := func(args ...string) *exec.Cmd {
		cmd := exec.CommandContext(ctx, os.Args[0], append([]string{"-redis", rdb.Options().Addr, "-stream", stream}, args...)...)
		cmd.Stderr = os.Stderr
		return cmd
	}

	doomed := worker("-stuck-at", "42")
	output, err := doomed.StdoutPipe()
	if err := errors.Join(err, doomed.Start()); err != nil {
		return nil, err
	}
	line, err := bufio.NewReader(output).ReadString('\n')
	if kill(doomed); err != nil || !strings.HasPrefix(line, "stuck") {
		return nil, errors.Join(errors.New("the first worker has ended by itself"), err)
	}

	survivor := worker()
	if err := survivor.Start(); err != nil {
		return nil, err
	}
	defer kill(survivor)
	for ; ; time.Sleep(50 * time.Millisecond) {
		groups, err := rdb.XInfoGroups(ctx, stream).Result()
		if err != nil {
			return nil, err
		}
		if last := rdb.XRevRangeN(ctx, stream, "+", "-", 1).Val(); len(last) == 1 && groups[0].LastDeliveredID == last[0].ID && groups[0].Pending == 0 {
			return rdb.LRange(ctx, shipmentsOf(stream), 0, -1).Result()
		}
	}
}

func kill(worker *exec.Cmd) {
	_ = worker.Process.Kill() // it may have ended
	_ = worker.Wait()
}
