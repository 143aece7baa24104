package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"

	"github.com/bloomsync/bloomsync"
)

var errExists = errors.New("it exists; give --replace to replace it")

// writing is the flags that say how a whole filter is stored.
type writing struct {
	replace    bool
	changeKeys bool
	allowEmpty bool
	mirror     bool
	ttl        time.Duration
}

func (w *writing) addFlags(cmd *cobra.Command) {
	cmd.Flags().BoolVarP(&w.replace, "replace", "f", false, "replace an existing filter, in one step")
	cmd.Flags().BoolVar(&w.changeKeys, "change-keys", false, "let --replace change the filter between text, text in lower case and integers")
	cmd.Flags().BoolVar(&w.allowEmpty, "allow-empty", false, "let --replace put a filter with no keys in place")
	cmd.Flags().BoolVar(&w.mirror, "mirror", false, "in Redis, keep the first lookup of OpenRemote cheap")
	cmd.Flags().Var((*durationFlag)(&w.ttl), "ttl", "in Redis, let the filter expire after this long, such as 24h")
}

// prepare fails before the work if the result could not be stored.
func (w writing) prepare(ctx context.Context, p place) error {
	if p.rdb != nil {
		if w.replace {
			return nil
		}
		switch _, err := bloomsync.Inspect(ctx, p.rdb, p.name); {
		case errors.Is(err, bloomsync.ErrNotFound):
			return nil
		case err == nil || errors.Is(err, bloomsync.ErrCorrupt):
			return p.explain(errExists)
		default:
			return p.explain(err)
		}
	}
	if w.mirror || w.ttl != 0 {
		return errors.New("--mirror and --ttl are for filters in Redis")
	}
	if err := lockFile(ctx, p.path); err != nil {
		return err
	}
	switch err := checkIsFilter(p.path); {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return p.explain(err)
	case !w.replace:
		return p.explain(errExists)
	}
	return nil
}

// checkKeys refuses to put keys of another kind under the programs that read the filter at p.
func (w writing) checkKeys(ctx context.Context, p place, next holds) error {
	if !w.replace || w.changeKeys {
		return nil
	}
	old, known := fileHolds(p.path)
	if p.rdb != nil {
		info, err := bloomsync.Inspect(ctx, p.rdb, p.name)
		if errors.Is(err, bloomsync.ErrTryAgain) {
			return p.explain(err)
		}
		old, known = holds{info.IntegerKeys, info.LowerCase}, info.Capacity > 0
	}
	if known && old != next {
		return p.explain(fmt.Errorf("it holds %v, and its readers would break on %v; see --integers and --fold-case, or give --change-keys if you mean it", old, next))
	}
	return nil
}

// checkEmpty keeps a failed export from wiping a filter.
func (w writing) checkEmpty(isEmpty bool) error {
	if isEmpty && w.replace && !w.allowEmpty {
		return errors.New("there are no keys; to replace a filter with an empty one, give --allow-empty")
	}
	return nil
}

// checkMemory is for loading the filter in Redis. Any other failure is left for that to find.
func (p place) checkMemory(ctx context.Context) error {
	info, _ := bloomsync.Inspect(ctx, p.rdb, p.name)
	return checkMemory(info.Bytes + 2*info.LogBytes)
}

// isSame reports whether a and b are one filter, however they are spelt.
func isSame(ctx context.Context, a, b place) (bool, error) {
	if a.rdb == nil || b.rdb == nil {
		first, errFirst := os.Stat(a.path)
		second, errSecond := os.Stat(b.path)
		return errFirst == nil && errSecond == nil && os.SameFile(first, second), nil
	} else if a.name != b.name {
		return false, nil
	}
	// Two addresses can lead to one database, and then a key set through one shows through the other.
	key := "bloomsync:same:" + rand.Text()
	if err := b.rdb.Set(ctx, key, 1, 10*time.Second).Err(); err != nil {
		return false, b.explain(err)
	}
	defer b.rdb.Del(ctx, key)
	found, err := a.rdb.Exists(ctx, key).Result()
	return found > 0, a.explain(err)
}

// whole is a filter read into memory.
type whole interface {
	stats() bloomsync.Stats
	holds() holds
	store(context.Context, place, writing) error
	// absorb merges the filter at p into this one.
	absorb(ctx context.Context, p place) error
	// mergeInto merges this filter into the one at p, which it creates if need be.
	mergeInto(ctx context.Context, p place) error
}

func load(ctx context.Context, p place) (whole, error) {
	return eitherKind(p, func() (whole, error) { return loadAs(ctx, p, textKeys) }, func() (whole, error) { return loadAs(ctx, p, integerKeys) })
}

func loadAs[K bloomsync.Key](ctx context.Context, p place, k kind[K]) (f *local[K], err error) {
	f = &local[K]{kind: k}
	if p.rdb == nil {
		f.Filter, err = readFile[K](ctx, p.path)
		return f, err
	}
	if err := p.checkMemory(ctx); err != nil {
		return nil, err
	}
	bar := newBar(ctx, "loading "+p.name, -1)
	defer bar.close()
	f.Filter, err = bloomsync.Load[K](ctx, p.rdb, p.name, bloomsync.Progress(bar.report))
	return f, p.explainMissing(ctx, err)
}

// store without w.replace merges, should a filter have appeared in Redis since prepare.
func (f *local[K]) store(ctx context.Context, p place, w writing) error {
	if p.rdb == nil {
		return p.explain(writeFile(ctx, p.path, f.Filter))
	}
	bar := newBar(ctx, "saving "+p.name, -1)
	defer bar.close()
	write, opts := bloomsync.Save[K], []bloomsync.SaveOption{bloomsync.Progress(bar.report), bloomsync.TTL(w.ttl)}
	if w.replace {
		write = bloomsync.Replace[K]
	}
	if w.mirror {
		opts = append(opts, bloomsync.Mirror())
	}
	return p.explain(write(ctx, p.rdb, p.name, f.Filter, opts...))
}

func (f *local[K]) absorb(ctx context.Context, p place) error {
	other, err := loadAs(ctx, p, f.kind)
	if err == nil {
		err = f.Union(other.Filter)
	}
	if errors.Is(err, bloomsync.ErrMismatch) {
		err = fmt.Errorf("%w; filters that are to be merged must be built with the same --capacity, --rate, --hash and --fold-case", err)
	}
	return p.explain(err)
}

func (f *local[K]) mergeInto(ctx context.Context, p place) error {
	if p.rdb == nil {
		if err := lockFile(ctx, p.path); err != nil {
			return err
		}
		if err := f.absorb(ctx, p); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	} else if _, err := bloomsync.Inspect(ctx, p.rdb, p.name); errors.Is(err, bloomsync.ErrNotFound) {
		if err := p.checkModuleFilter(ctx); err != nil {
			return p.explain(err)
		}
	}
	if err := f.store(ctx, p, writing{}); err != nil {
		return err
	}
	stats := f.Stats()
	if p.rdb != nil {
		info, _ := bloomsync.Inspect(ctx, p.rdb, p.name) // only for the warning
		stats = info.Stats
	}
	warnIfOverfull(p.label, stats)
	return nil
}

func parsePlaces(ctx context.Context, args []string) (places []place, err error) {
	places = make([]place, len(args))
	for i := 0; i < len(args) && err == nil; i++ {
		places[i], err = parsePlace(ctx, args[i])
	}
	return places, err
}

func copyCommand() *cobra.Command {
	var w writing
	cmd := &cobra.Command{
		Use:   "copy SOURCE TARGET",
		Short: "Copy a filter between files and Redis",
		Example: `  bloomsync copy redis://localhost/users backup.bloom
  bloomsync copy backup.bloom redis://localhost/users --replace`,
		Args: arguments(2, 2),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx := cmd.Context()
			places, err := parsePlaces(ctx, args)
			if err != nil {
				return err
			}
			if same, err := isSame(ctx, places[0], places[1]); err != nil {
				return err
			} else if same {
				return fmt.Errorf("%s and %s are the same filter; replacing it with its own copy would erase the keys added meanwhile", places[0].label, places[1].label)
			}
			if err := w.prepare(ctx, places[1]); err != nil {
				return err
			}
			f, err := load(ctx, places[0])
			if err != nil {
				return err
			}
			if err := w.checkKeys(ctx, places[1], f.holds()); err != nil {
				return err
			}
			if err := w.checkEmpty(f.stats().Fill == 0); err != nil {
				return places[0].explain(err)
			}
			return f.store(ctx, places[1], w)
		},
	}
	w.addFlags(cmd)
	return cmd
}

func mergeCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "merge SOURCE... TARGET",
		Short: "Add the keys of filters to another",
		Long: `Add the keys of filters to another, which is created if need be. All must have
been built with the same --capacity and --rate.`,
		Example: `  bloomsync merge monday.bloom tuesday.bloom redis://localhost/week`,
		Args:    arguments(2, -1),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx := cmd.Context()
			places, err := parsePlaces(ctx, args)
			if err != nil {
				return err
			}
			f, err := load(ctx, places[0])
			for i := 1; i < len(places)-1 && err == nil; i++ {
				err = f.absorb(ctx, places[i])
			}
			if err != nil {
				return err
			}
			return f.mergeInto(ctx, places[len(places)-1])
		},
	}
}

func deleteCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "delete FILTER",
		Short:   "Delete a filter",
		Example: `  bloomsync delete redis://localhost/users`,
		Args:    arguments(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx := cmd.Context()
			p, err := parsePlace(ctx, args[0])
			if err != nil {
				return err
			}
			return p.explain(p.delete(ctx))
		},
	}
}

// delete fails for a filter that is missing.
func (p place) delete(ctx context.Context) error {
	if p.rdb == nil {
		if err := checkIsFilter(p.path); err != nil {
			return err
		}
		defer clearLeftovers(filepath.Dir(p.path))
		return withLock(ctx, p.path, func() error { return os.Remove(p.path) })
	}
	if _, err := bloomsync.Inspect(ctx, p.rdb, p.name); errors.Is(err, bloomsync.ErrNotFound) {
		return p.explainMissing(ctx, err)
	}
	return bloomsync.Delete(ctx, p.rdb, p.name)
}
