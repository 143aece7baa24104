// Command guardedhttp serves a table of users. Requests for users that do not
// exist never reach the table. Start as many as you like:
//
//	go run -C examples/guardedhttp . [-listen localhost:8080] [-db postgres://…]
//	curl -X PUT -d bio=Hello localhost:8080/users/ann
//	curl localhost:8080/users/ann localhost:8080/users/bob
package main

import (
	"context"
	"database/sql"
	"errors"
	"flag"
	"log"
	"log/slog"
	"net/http"
	"strings"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/redis/go-redis/v9"
	_ "modernc.org/sqlite"

	"github.com/bloomsync/bloomsync"
)

var (
	listen   = flag.String("listen", "localhost:8080", "address to serve on")
	database = flag.String("db", "users.db?_pragma=busy_timeout(5000)", "a postgres:// URL, or an SQLite file")
	address  = flag.String("redis", "localhost:6379", "address of Redis, or of a sentinel")
	master   = flag.String("master", "", "with a sentinel, the name of the master")
	every    = flag.Duration("rebuild-every", 24*time.Hour, "how often to drop deleted names")
)

func main() {
	flag.Parse()
	log.Fatal(serve(context.Background()))
}

func serve(ctx context.Context) error {
	driver := "sqlite"
	if strings.HasPrefix(*database, "postgres") {
		driver = "pgx"
	}
	db, err := sql.Open(driver, *database)
	if err == nil {
		_, err = db.ExecContext(ctx, `CREATE TABLE IF NOT EXISTS users (name TEXT PRIMARY KEY, bio TEXT)`)
	}
	if err != nil {
		return err
	}
	rdb := redis.NewUniversalClient(&redis.UniversalOptions{Addrs: []string{*address}, MasterName: *master})
	// One process scans the table: at the first start, after Redis may have lost writes, and to rebuild.
	names, err := bloomsync.OpenFrom(ctx, rdb, "users", table{db}.scanNames, bloomsync.CreateIfMissing(100_000, 0.01),
		bloomsync.AutoRebuild(bloomsync.RebuildPolicy{Age: *every, Layers: 2}), bloomsync.Logger(slog.Default()))
	if err != nil {
		return err
	}
	server := &http.Server{Addr: *listen, Handler: routes(table{db}, names), ReadTimeout: 10 * time.Second}
	return errors.Join(server.ListenAndServe(), names.Close(ctx))
}
