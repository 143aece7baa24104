package main

import (
	"context"
	"database/sql"
	"errors"
	"io"
	"log/slog"
	"net/http"

	"github.com/bloomsync/bloomsync"
)

// table is the system of record.
type table struct{ *sql.DB }

func (db table) scanNames(ctx context.Context, add func(string)) error {
	rows, err := db.QueryContext(ctx, `SELECT name FROM users`)
	if err != nil {
		return err
	}
	for err == nil && rows.Next() {
		var name string
		err = rows.Scan(&name)
		add(name)
	}
	return errors.Join(err, rows.Err(), rows.Close())
}

func (db table) loadBio(ctx context.Context, name string) (bio string, err error) {
	err = db.QueryRowContext(ctx, `SELECT bio FROM users WHERE name = $1`, name).Scan(&bio)
	return bio, err
}

func routes(db table, names *bloomsync.Shared[string]) http.Handler {
	users, mux := bloomsync.NewGuard(names, db.loadBio), http.NewServeMux()
	mux.HandleFunc("GET /users/{name}", func(w http.ResponseWriter, r *http.Request) {
		bio, err := users.Get(r.Context(), r.PathValue("name"))
		respond(w, bio, err)
	})
	mux.HandleFunc("PUT /users/{name}", func(w http.ResponseWriter, r *http.Request) {
		name, bio := r.PathValue("name"), r.FormValue("bio")
		respond(w, "saved", users.Insert(r.Context(), name, func(ctx context.Context) error {
			_, err := db.ExecContext(ctx, `INSERT INTO users VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET bio = $2`, name, bio)
			return err
		}))
	})
	mux.HandleFunc("DELETE /users/{name}", func(w http.ResponseWriter, r *http.Request) {
		_, err := db.ExecContext(r.Context(), `DELETE FROM users WHERE name = $1`, r.PathValue("name"))
		respond(w, "deleted", err) // a later rebuild drops the key
	})
	return mux
}

func respond(w http.ResponseWriter, body string, err error) {
	switch {
	case errors.Is(err, bloomsync.ErrAbsent):
		http.Error(w, "no such user, says the filter", http.StatusNotFound)
	case errors.Is(err, sql.ErrNoRows):
		http.Error(w, "no such user, says the database", http.StatusNotFound)
	case err != nil:
		slog.Error("request failed", "error", err)
		http.Error(w, "try again later", http.StatusServiceUnavailable)
	default:
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		_, _ = io.WriteString(w, body+"\n") // the client may have gone
	}
}
