package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/gofrs/flock"
)

// A command that changes a file keeps two more beside it: a lock, since the
// file itself is replaced, and the new file while that is being written.

const (
	scratchPrefix             = ".bloomsync-"
	lockSuffix, partialSuffix = ".lock", ".partial"
)

// resolved follows a link, so that the file is replaced and the link stays.
func resolved(path string) string {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	}
	return path
}

// scratchName is the same for every spelling of path.
func scratchName(path string) string {
	dir, name := filepath.Split(resolved(path))
	return fmt.Sprintf("%s%s%.8x", dir, scratchPrefix, sha256.Sum256([]byte(strings.ToLower(name))))
}

// heldLocks are released when the command ends.
var heldLocks []*flock.Flock

// lockFile keeps other commands from changing path until this one ends, so that
// two never erase each other's keys. It refuses a file that is read-only.
func lockFile(ctx context.Context, path string) error {
	lock, err := awaitLock(ctx, path, func() { say("waiting for another command that is changing %s", path) })
	if err == nil {
		heldLocks = append(heldLocks, lock)
		clearLeftovers(filepath.Dir(lock.Path()))
	}
	return err
}

const lockTimeout = 10 * time.Second

// withLock is lockFile for one short step, which waits for at most lockTimeout.
func withLock(ctx context.Context, path string, do func() error) error {
	return withLockUntil(ctx, time.Now().Add(lockTimeout), path, do)
}

// withLockUntil tries the lock once even if deadline has passed.
func withLockUntil(ctx context.Context, deadline time.Time, path string, do func() error) error {
	waiting, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	lock, err := awaitLock(waiting, path, func() {})
	if errors.Is(err, context.DeadlineExceeded) {
		return retryableError{fmt.Errorf("another command has been changing %s for %v", path, lockTimeout)}
	} else if err != nil {
		return err
	}
	defer release(lock)
	return do()
}

// awaitLock calls waiting once, if it has to wait.
func awaitLock(ctx context.Context, path string, waiting func()) (*flock.Flock, error) {
	if err := checkWritable(path); err != nil {
		return nil, err
	}
	for waiting = sync.OnceFunc(waiting); ; time.Sleep(5 * time.Millisecond) {
		lock, err := tryLock(scratchName(path) + lockSuffix)
		if failed, ok := errors.AsType[*fs.PathError](err); ok {
			failed.Path = path
		}
		if err != nil || lock != nil {
			return lock, err
		}
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		waiting()
	}
}

func checkWritable(path string) error {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return nil //nolint:nilerr // reading it will tell
	}
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err == nil {
		err = file.Close()
	}
	if errors.Is(err, fs.ErrPermission) || info.Mode().Perm()&0o222 == 0 { // root can open any file
		return fmt.Errorf("%s is read-only, so it is left alone", path)
	}
	return err
}

// tryLock returns nil if another command has the lock.
func tryLock(path string) (*flock.Flock, error) {
	lock := flock.New(path, flock.SetPermissions(0o666))
	if locked, err := lock.TryLock(); !locked {
		return nil, err
	}
	// The last holder may have removed the file after this command opened it.
	held, errHeld := lock.Stat()
	named, errNamed := os.Stat(path)
	if errHeld != nil || errNamed != nil || !os.SameFile(held, named) {
		return nil, lock.Close()
	}
	return lock, nil
}

// release cannot fail the command: the next one clears what is left.
func release(lock *flock.Flock) {
	_ = os.Remove(strings.TrimSuffix(lock.Path(), lockSuffix) + partialSuffix)
	err := os.Remove(lock.Path())
	if _ = lock.Close(); err != nil {
		_ = os.Remove(lock.Path()) // Windows removes only a file that nobody has open
	}
}

func releaseLocks() {
	for _, lock := range heldLocks {
		release(lock)
	}
}

// clearLeftovers removes the files of commands that were killed.
func clearLeftovers(dir string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if name := entry.Name(); strings.HasPrefix(name, scratchPrefix) && strings.HasSuffix(name, lockSuffix) {
			if lock, _ := tryLock(filepath.Join(dir, name)); lock != nil {
				release(lock)
			}
		}
	}
}
