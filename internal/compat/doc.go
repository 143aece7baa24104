// Package compat tests that the current code opens what each release has stored in a real
// Redis, and that the releases refuse format 2. It builds them from the repository's history.
package compat
