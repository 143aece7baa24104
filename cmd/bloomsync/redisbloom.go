package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/bloomsync/bloomsync"
)

// bloomModules maps TYPE's reply for a module's Bloom filter to the module. Keys of other types are
// ignored: BF commands never read them, and bloomsync's keys have a prefix, so they do not collide.
var bloomModules = map[string]string{"MBbloom--": "RedisBloom", "bloomfltr": "valkey-bloom"}

// maxNameBytes is the library's limit.
const maxNameBytes = 1024

// checkModuleFilter returns an error if p's name is a module's Bloom filter. Treating
// that name as free would answer "no" for each of its keys.
func (p place) checkModuleFilter(ctx context.Context) error {
	if p.rdb == nil || len(p.name) > maxNameBytes {
		return nil
	}
	keyType, err := p.rdb.Type(ctx, p.name).Result()
	if module, isFilter := bloomModules[keyType]; isFilter {
		return fmt.Errorf("key %.64q is a %s filter, which bloomsync cannot read; build a bloomsync filter from its keys", p.name, module)
	}
	// An ACL that is limited to bloomsync's keys is valid, and hides the module's.
	if err == nil || redis.HasErrorPrefix(err, "NOPERM") || strings.HasPrefix(err.Error(), "ERR unknown command") {
		return nil
	}
	return retryableError{err}
}

// explainMissing replaces ErrNotFound, and only that, with the error of checkModuleFilter.
func (p place) explainMissing(ctx context.Context, err error) error {
	if errors.Is(err, bloomsync.ErrNotFound) {
		return cmp.Or(p.checkModuleFilter(ctx), err)
	}
	return err
}

// retryableError also matches [bloomsync.ErrTryAgain].
type retryableError struct{ error }

func (e retryableError) Unwrap() []error { return []error{e.error, bloomsync.ErrTryAgain} }
