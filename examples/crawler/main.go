// Command crawler crawls a site that it serves itself. Its workers each have
// their own replica, as separate processes would, and fetch every page once.
// A page counts as seen only when its fetch has succeeded, so one that fails is tried again.
//
//	go run ./examples/crawler [-redis localhost:6379]
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
)

const (
	pages   = 2000
	workers = 4
	tries   = 3
)

func main() {
	addr := flag.String("redis", "localhost:6379", "address of Redis")
	flag.Parse()
	links, fetches, err := run(context.Background(), *addr)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%d workers saw %d links and fetched %d pages of %d.\n", workers, links, fetches, pages)
}

// site is pages that each link to five others. One in ten fails the first time.
type site struct {
	fetches atomic.Int64 // that have succeeded
	failed  sync.Map
}

func (s *site) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	page, _ := strconv.Atoi(r.URL.Path[1:])
	if _, again := s.failed.LoadOrStore(page, true); page%10 == 0 && !again {
		http.Error(w, "try later", http.StatusServiceUnavailable)
		return
	}
	s.fetches.Add(1)
	for _, next := range []int{page + 1, 2 * page, 3*page + 1, page / 2, 0} {
		_, _ = fmt.Fprintf(w, `<a href="/%d">next</a>`, next%pages)
	}
}

type crawl struct {
	frontier   chan string
	unfinished sync.WaitGroup // the URLs in the frontier or being fetched
	links      atomic.Int64
}

func run(ctx context.Context, addr string) (links, fetches int64, err error) {
	s := new(site)
	server := httptest.NewServer(s)
	defer server.Close()
	rdb := redis.NewClient(&redis.Options{Addr: addr})
	defer func() { err = errors.Join(err, rdb.Close()) }()

	name, replicas := "crawl-"+rand.Text(), make([]*bloomsync.Shared[string], workers)
	for i := range replicas {
		// A false positive is a page never fetched, so the rate is tight.
		replicas[i], err = bloomsync.Open[string](ctx, rdb, name, bloomsync.CreateIfMissing(1000, 1e-9), bloomsync.TTL(time.Minute))
		if err != nil {
			return 0, 0, err
		}
		defer func() { err = errors.Join(err, replicas[i].Close(ctx)) }()
	}

	c := &crawl{frontier: make(chan string, 5*pages+1)}
	c.offer(replicas[0], server.URL+"/0")
	var working sync.WaitGroup
	errs := make([]error, workers)
	for i, seen := range replicas {
		working.Go(func() {
			for url := range c.frontier {
				errs[i] = cmp.Or(errs[i], c.visit(ctx, seen, server.URL, url))
				c.unfinished.Done()
			}
		})
	}
	c.unfinished.Wait()
	close(c.frontier)
	working.Wait()
	return c.links.Load(), s.fetches.Load(), errors.Join(errs...)
}

var href = regexp.MustCompile(`href="([^"]+)"`)

// visit fetches url, unless a worker in any process has done so.
func (c *crawl) visit(ctx context.Context, seen *bloomsync.Shared[string], base, url string) (err error) {
	for range tries {
		_, err = seen.Once(ctx, url, func(ctx context.Context) error {
			body, err := fetch(ctx, url)
			for _, match := range href.FindAllSubmatch(body, -1) {
				c.offer(seen, base+string(match[1]))
			}
			return err
		})
		if err == nil {
			break
		}
	}
	return err
}

func fetch(ctx context.Context, url string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	body, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s", url, response.Status)
	}
	if err := errors.Join(err, response.Body.Close()); err != nil {
		return nil, err
	}
	return body, nil
}

// offer queues a link, unless the local replica knows that it has been fetched.
func (c *crawl) offer(seen *bloomsync.Shared[string], link string) {
	c.links.Add(1)
	if fetched, err := seen.Test(link); !fetched || err != nil {
		c.unfinished.Add(1)
		c.frontier <- link
	}
}
