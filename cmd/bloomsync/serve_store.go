package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/bloomsync/bloomsync"
	"github.com/bloomsync/bloomsync/cmd/bloomsync/internal/sidecar"
)

const fileSuffix = ".bloom"

// served is the [sidecar.Store] of serve: it knows the place of each name.
type served struct {
	named           map[string]place
	others          *place // a server or a folder
	readOnly, fresh bool
	hash            hashFlag // of new filters
}

func (s *served) include(ctx context.Context, arg string) (err error) {
	p := place{label: arg, path: arg}
	if isURL(arg) {
		if p, err = parseRedis(ctx, arg, eitherWay); err != nil {
			return err
		}
	} else if info, err := os.Stat(arg); err != nil {
		return err
	} else if !info.IsDir() {
		p.name = strings.TrimSuffix(filepath.Base(arg), fileSuffix)
	}
	if p.rdb == nil && !s.readOnly && p.name == "" {
		clearLeftovers(p.path)
	}
	switch other, taken := s.named[p.name]; {
	case p.name == "" && s.others != nil:
		return fmt.Errorf("give one server or folder, not both %s and %s", s.others.label, p.label)
	case p.name == "":
		s.others = &p
	case taken:
		return fmt.Errorf("%s and %s would both be served as %q", other.label, p.label, p.name)
	default:
		s.named[p.name] = p
	}
	return nil
}

func (s *served) place(name string) (place, error) {
	if p, isNamed := s.named[name]; isNamed {
		return p, nil
	}
	stem, hasSuffix := strings.CutSuffix(name, fileSuffix)
	_, isNamed := s.named[stem]
	switch {
	case s.others != nil && s.others.rdb != nil && (!hasSuffix || !isNamed):
		return place{label: fmt.Sprintf("%.64q", name), rdb: s.others.rdb, server: s.others.server, name: name}, nil
	case hasSuffix: // or the file would pass for a missing one
		return place{}, fmt.Errorf("a file is served without its %s, as %.64q", fileSuffix, stem)
	case s.others == nil:
		return place{}, fmt.Errorf("%.64q is not one of the filters that this server was started with", name)
	}
	file, err := filepath.Localize(name + fileSuffix)
	if err != nil || name == "" || strings.Contains(name, "/") {
		return place{}, fmt.Errorf("%.64q cannot be a file's name", name)
	}
	if _, err := os.Stat(s.others.path); err != nil { // its filters must not pass for empty ones
		return place{}, fmt.Errorf("the folder cannot be read: %s", err.Error())
	}
	return place{label: file, path: filepath.Join(s.others.path, file), name: name}, nil
}

// at calls do with name's place, and makes a missing file a missing filter.
func (s *served) at(name string, do func(place) error) error {
	p, err := s.place(name)
	if err != nil {
		return err
	}
	return missingFilter(do(p))
}

func missingFilter(err error) error {
	if failed, ok := errors.AsType[*fs.PathError](err); ok && errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: %s", bloomsync.ErrNotFound, failed.Path)
	}
	return err
}

func (s *served) Backend(name string) string {
	p, _ := s.place(name) // a name with no location fails without waiting
	return cmp.Or(p.server, p.path)
}

func (s *served) Look(ctx context.Context, name string) (size uint64, ttl time.Duration, err error) {
	err = s.at(name, func(p place) error {
		if p.rdb == nil {
			info, err := os.Stat(p.path)
			if err == nil {
				size = uint64(info.Size())
			}
			return err
		}
		moduleErr := make(chan error, 1)
		go func() { moduleErr <- p.checkModuleFilter(ctx) }() // concurrently, so that a lookup in a missing filter stays one round trip
		info, err := bloomsync.Inspect(ctx, p.rdb, p.name)
		size, ttl = info.Bytes, info.TTL
		if len(info.Damage) > 0 {
			return nil // it exists, and opening it will tell
		} else if errors.Is(err, bloomsync.ErrNotFound) {
			return cmp.Or(<-moduleErr, err)
		}
		return err
	})
	return size, ttl, err
}

func (s *served) Open(ctx context.Context, name string, changed func(bloomsync.Stats)) (f sidecar.Filter, err error) {
	err = s.at(name, func(p place) error {
		f, err = eitherKind(p,
			func() (sidecar.Filter, error) { return openServed(ctx, s, p, textKeys, changed) },
			func() (sidecar.Filter, error) { return openServed(ctx, s, p, integerKeys, changed) })
		return err
	})
	return f, err
}

func openServed[K bloomsync.Key](ctx context.Context, s *served, p place, k kind[K], changed func(bloomsync.Stats)) (sidecar.Filter, error) {
	if p.rdb != nil {
		return openReplica(ctx, s, p, k, changed)
	}
	f := &servedFile[K]{path: p.path, kind: k, changed: changed, writing: make(chan struct{}, 1)}
	_, err := f.current(ctx, true)
	return f, err
}

func (s *served) Create(ctx context.Context, name string, spec sidecar.Spec) error {
	opts := s.hash.appendOption(spec.Options())
	return s.at(name, func(p place) error {
		if p.rdb != nil {
			return createInRedis(ctx, p, spec, opts)
		}
		return withLock(ctx, p.path, func() error {
			if _, err := os.Lstat(p.path); err == nil {
				return sidecar.ErrExists
			}
			f, err := bloomsync.New[[]byte](spec.Capacity, spec.Rate, opts...)
			if err != nil {
				return err
			}
			return writeFile(ctx, p.path, f)
		})
	})
}

func (s *served) Delete(ctx context.Context, name string) error {
	return s.at(name, func(p place) error { return p.delete(ctx) })
}

func (s *served) Expire(ctx context.Context, name string, ttl time.Duration) error {
	return s.at(name, func(p place) error {
		if p.rdb != nil {
			return p.explainMissing(ctx, bloomsync.Expire(ctx, p.rdb, p.name, ttl))
		} else if _, err := os.Stat(p.path); err != nil {
			return err
		}
		return fmt.Errorf("%s is a file, which cannot expire", p.label)
	})
}

// ofItems reads a client's items as the command reads a list for the same filter.
func (k kind[K]) ofItems(items [][]byte, folded bool) ([]K, error) {
	if folded {
		lower := make([][]byte, len(items))
		for i, item := range items {
			var err error
			if lower[i], err = lowerCase(item); err != nil {
				return nil, fmt.Errorf("%w: %w", sidecar.ErrItem, err)
			}
		}
		items = lower
	}
	if keys, same := any(&items).(*[]K); same {
		return *keys, nil
	}
	keys, err := k.parse(&block{list: "the filter holds integers", lines: items, keys: items}, nil)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", sidecar.ErrItem, err)
	}
	return keys, nil
}
