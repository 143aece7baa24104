package integration

import (
	"context"
	"errors"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/bitmap"
	"github.com/bloomsync/bloomsync/group"
	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/expect/filtertest"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

// readDocumentedACL returns the ACL SETUSER commands for user in the manual, in order.
func readDocumentedACL(user string) (commands [][]any) {
	manual := string(expect.Must(os.ReadFile("../../docs/operations.md")))
	for _, text := range regexp.MustCompile("ACL SETUSER "+user+" [^`]*").FindAllString(manual, -1) {
		var args []any
		for word := range strings.FieldsSeq(text) {
			args = append(args, word)
		}
		commands = append(commands, args)
	}
	return commands
}

func grantDocumentedACL(server *redistest.Server, user string) {
	server.Do(readDocumentedACL(user)[0]...)
}

func TestACL_DocumentedRulesAreSufficient(t *testing.T) {
	t.Parallel()
	for _, topology := range []string{"standalone", "Cluster", "ReadOnly Cluster"} {
		t.Run(topology, func(t *testing.T) {
			t.Parallel()
			var nodes []*redistest.Server
			if topology == "standalone" {
				nodes = append(nodes, redistest.Start(t))
			} else {
				nodes = redistest.StartCluster(t, false).Nodes
			}
			as := func(user string) redis.UniversalClient {
				rdb := redis.NewUniversalClient(&redis.UniversalOptions{
					Addrs: []string{nodes[0].Addr}, Username: user, Password: "password", IsClusterMode: len(nodes) > 1, ReadOnly: topology == "ReadOnly Cluster",
				})
				t.Cleanup(func() { expect.OK(t, rdb.Close()) })
				return rdb
			}
			for _, node := range nodes {
				grantDocumentedACL(node, "app")
				grantDocumentedACL(node, "reader")
			}
			rdb := as("app")
			exerciseFilters(t, rdb, as("reader"))
			for _, node := range nodes {
				node.Do(readDocumentedACL("app")[1]...)
			}
			exerciseGroupsAndBitmaps(t, rdb)
			for _, node := range nodes {
				for _, denied := range expect.Must(node.Admin.ACLLog(ctx, 10).Result()) {
					t.Errorf("denied to %s: %s", denied.Username, denied.Object)
				}
				node.Do("acl", "setuser", "app", "resetchannels")
			}

			a, b := openShared(t, rdb, create), openShared(t, rdb)
			expect.OK(t, a.Add(ctx, "polled"))
			waitUntil(t, "the key to arrive by polling", func() bool { return expect.Must(b.Test("polled")) && b.Status().Polling })
		})
	}
}

func exerciseFilters(t *testing.T, rdb, readOnly redis.UniversalClient) {
	expect.OK(t, bloomsync.Save(ctx, rdb, name, filtertest.NewFilter(nil, 1000, 0.01), bloomsync.TTL(time.Hour), bloomsync.Mirror()))
	a, remote, reader := openShared(t, rdb), openRemote(t, rdb), openShared(t, readOnly, bloomsync.ReadOnly())
	keys := addAndFlush(t, a, "key", 5000)
	expect.Must(remote.AddIfNew(ctx, "claimed"))
	expect.OK(t, openFrom(t, rdb, newSource(keys), noGrace).Close(ctx))
	expect.OK(t, bloomsync.NewGuard(a, loadUpperCase).Insert(ctx, "inserted", func(context.Context) error { return nil }))
	expect.OK(t, a.Rebuild(ctx, newSource(keys)))
	assertContainsAfterSync(t, reader, keys)
	filtertest.AssertContainsAll(t, loadFilter(t, readOnly), keys)
	expect.Must(bloomsync.Verify(ctx, readOnly, name))
	if status := reader.Status(); status.Errors > 0 {
		t.Errorf("%+v", status)
	}
	expect.OK(t, reader.Close(ctx))

	layers := expect.Must(rdb.HGetAll(ctx, "bloomsync:{f}:layers").Result())
	for id := range layers {
		expect.OK(t, rdb.Del(ctx, "bloomsync:f:"+id+":0").Err())
	}
	waitForConvergence(t, rdb, keys, a)
	expect.OK(t, bloomsync.Expire(ctx, rdb, name, 0))
	waitForCheckpoint(t, rdb)
	if names := expect.Must(bloomsync.List(ctx, readOnly)); !slices.Equal(names, []string{name}) {
		t.Errorf("List returned %q", names)
	}
	expect.OK(t, errors.Join(a.Close(ctx), bloomsync.Delete(ctx, rdb, name)))
}

func exerciseGroupsAndBitmaps(t *testing.T, rdb redis.UniversalClient) {
	seen := expect.Must(group.New[string](rdb, "seen", 10, 0.01, group.TTL(time.Hour)))
	expect.OK(t, errors.Join(seen.Add(ctx, "ann", "first"), seen.AddBatch(ctx, "ann", expect.Named("item", 100))))
	if !expect.Must(seen.Test(ctx, "ann", "first")) {
		t.Error("a group has lost a key")
	}
	online := expect.Must(bitmap.Open(ctx, rdb, "online:1", 100))
	expect.OK(t, errors.Join(
		seen.Delete(ctx, "ann"), online.Set(ctx, 7), online.Refresh(ctx),
		bitmap.Replace(ctx, rdb, "online:2", online.Bitmap()), bitmap.Save(ctx, rdb, "online:2", online.Bitmap()),
	))
}

// Redis 8 quotes the user's name in NOPERM, and every version the command's or the key's.
func TestACL_UserNameDoesNotChangeErrorKind(t *testing.T) {
	server, _ := startParallelServer(t)
	for _, user := range []string{"BLOOM", "BUSY", "LOADING"} {
		server.Do("acl", "setuser", user, "on", ">password", "+@connection")
		rdb := redistest.NewClient(t, &redis.Options{Addr: server.Addr, Username: user, Password: "password"})
		for call, run := range callsOfAllPackages {
			if err := run(ctx, rdb); !errors.Is(err, bloomsync.ErrRefused) || errors.Is(err, bloomsync.ErrTryAgain) {
				t.Errorf("%s as %s: %v", call, user, err)
			}
		}
	}
}
