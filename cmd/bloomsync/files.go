package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/bloomsync/bloomsync"
	fileformat "github.com/bloomsync/bloomsync/internal/file"
)

func readFile[K bloomsync.Key](ctx context.Context, path string) (*bloomsync.Filter[K], error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	if checkIsFilter(path) == nil {
		if err := checkMemory(uint64(max(0, sizeOf(file)))); err != nil {
			return nil, err
		}
	}
	bar := newBar(ctx, "reading "+path, sizeOf(file))
	defer bar.close()
	f, err := bloomsync.Read[K](io.TeeReader(file, bar))
	if err != nil {
		return nil, err
	}
	if n, _ := file.Read(make([]byte, 1)); n > 0 {
		return nil, fmt.Errorf("%w: other data follows the filter", bloomsync.ErrCorrupt)
	}
	return f, nil
}

// sizeOf returns -1 for a pipe.
func sizeOf(file *os.File) int64 {
	if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
		return info.Size()
	}
	return -1
}

// checkIsFilter keeps a mistyped command from destroying some other file.
func checkIsFilter(path string) error {
	if info, err := os.Stat(path); err != nil {
		return err
	} else if !info.Mode().IsRegular() {
		return errors.New("it is not a regular file")
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	hasMagic, err := fileformat.HasMagic(file)
	if err == nil && !hasMagic {
		return errors.New("it is not a bloomsync file, so it is left alone")
	}
	return err
}

// fileHolds reads only the header of a filter's file.
func fileHolds(path string) (h holds, known bool) {
	file, err := os.Open(path)
	if err != nil {
		return h, false
	}
	defer func() { _ = file.Close() }()
	spec, err := fileformat.ReadSpec(file)
	return holds{spec.Hash.Integers, spec.LowerCase()}, err == nil
}

// writeFile puts f at path in one step, so that a failure leaves the old file whole. The caller has path's lock.
func writeFile[K bloomsync.Key](ctx context.Context, path string, f *bloomsync.Filter[K]) (err error) {
	path = resolved(path)
	partial := scratchName(path) + partialSuffix
	_ = os.Remove(partial) // that of a command that was killed
	old, errOld := os.Stat(path)
	mode := os.FileMode(0o666)
	if errOld == nil {
		mode = 0o600 // a descriptor that is opened before copyAccess would keep its access
	}
	file, err := os.OpenFile(partial, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	defer func() {
		_ = os.Remove(partial)
		if failed, ok := errors.AsType[*fs.PathError](err); ok {
			failed.Path = path
		}
	}()
	if err != nil {
		return err
	}
	if errOld == nil {
		err = copyAccess(file, path, old)
	}
	if err == nil {
		bar := newBar(ctx, "writing "+path, int64(f.Stats().Bytes))
		_, err = f.WriteTo(io.MultiWriter(file, bar))
		bar.close()
	}
	if err = cmp.Or(err, file.Sync(), file.Close(), ctx.Err()); err != nil {
		return err
	}
	// serve tells a new file by its time, which the system keeps only to a few milliseconds.
	if written, err := os.Stat(partial); err == nil && errOld == nil && !written.ModTime().After(old.ModTime()) {
		_ = os.Chtimes(partial, time.Time{}, old.ModTime().Add(time.Microsecond))
	}
	if err := os.Rename(partial, path); err != nil {
		return err
	}
	if dir, err := os.Open(filepath.Dir(path)); err == nil { // so that the rename outlasts a power cut, where folders can be synced
		_, _ = dir.Sync(), dir.Close()
	}
	return nil
}
