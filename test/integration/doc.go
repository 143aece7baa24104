// Package integration tests the public API against Redis servers and miniredis, with one file for each feature.
package integration
