package main

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
)

// buildCommand returns a new folder that holds the command.
func buildCommand() (dir string) {
	dir = must(os.MkdirTemp("", "bloomsync-bench"))
	build := exec.Command("go", "build", "-C", "..", "-o", filepath.Join(dir, "bloomsync"), "./cmd/bloomsync")
	build.Stderr = os.Stderr
	check(build.Run())
	return dir
}

// commandSuite times whole processes on a list in the page cache.
func commandSuite() {
	const lines = 10_000_000
	dir := buildCommand()
	defer func() { check(os.RemoveAll(dir)) }()
	file := must(os.Create(filepath.Join(dir, "urls")))
	w := bufio.NewWriter(file)
	for i := range lines {
		if i%10 == 0 {
			i = rand.IntN(i + 1)
		}
		must(fmt.Fprintf(w, "https://www.site%d.example.com/articles/%d/page?ref=%d\n", i%9973, i, i%97))
	}
	check(errors.Join(w.Flush(), file.Close()))

	check(exec.Command("gzip", "-1", "-k", file.Name()).Run())

	table("10 million URL-like lines, about a tenth of them repeats", "command", "s", "million lines a second", "speed ÷ awk", "peak MB")
	var awk float64
	for i, script := range []string{
		`awk '!s[$0]++' urls`, `bloomsync dedupe < urls`, `bloomsync dedupe --hash metro < urls`, `cat urls | bloomsync dedupe`,
		`bloomsync build -f f urls`, `cat urls | bloomsync build -f f`, `bloomsync build -f f urls -n 1e7`, `bloomsync test f urls`,
		`bloomsync build -f x urls -n 1e7 --hash xxh3`, `bloomsync test x urls`,
		`bloomsync build -f g urls -n 1e7 --fold-case`, `bloomsync build -f h urls -n 1e7 --field 3 --separator /`,
		`bloomsync build -f h urls -n 1e7 --column 3 --separator /`, `bloomsync build -f h urls.gz -n 1e7`,
	} {
		var samples []float64
		var peak int64
		for range min(*rounds, 1+4*i) {
			cmd := exec.Command("sh", "-c", `PATH=".:$PATH"; `+script+" > /dev/null")
			cmd.Dir, cmd.Stderr = dir, os.Stderr
			samples = append(samples, timed(1e9, func() { check(cmd.Run()) }))
			peak = cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss // kB on Linux
		}
		seconds := median(samples)
		awk = cmp.Or(awk, seconds)
		row("`"+strings.ReplaceAll(script, "|", `\|`)+"`", figure(seconds), figure(lines/seconds/1e6), figure(awk/seconds), figure(float64(peak)/1000))
	}
}
