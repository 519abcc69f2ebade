package gpusim

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// root finds the module's root, from the directory that the process started in.
var root = sync.OnceValues(func() (string, error) {
	for directory := startedIn; ; directory = filepath.Dir(directory) {
		if _, err := os.Stat(filepath.Join(directory, Driver.Source)); err == nil {
			return directory, nil
		}
		if directory == filepath.Dir(directory) {
			return "", errors.New("the doubles are built in lccl's source tree; on a real GPU set LCCL_TEST_GPU=real")
		}
	}
})

var startedIn, _ = os.Getwd()

// Build returns the path of the library, alone in its directory. It is compiled once
// for each version of its sources, into a cache that all the user's processes share.
func (d Double) Build() (string, error) {
	top, err := root()
	if err != nil {
		return "", err
	}
	flags := []string{"-std=c++20", "-O1", "-pthread", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off",
		"-Wall", "-Wno-unknown-pragmas", "-I.", "-Wl,-z,defs,--as-needed,-soname," + d.Soname, d.Source, "-ldl"}
	sum := sha256.New()
	fmt.Fprintln(sum, runtime.GOARCH, flags)
	if err := hashSources(sum, top, filepath.Join(top, d.Source), map[string]bool{}); err != nil {
		return "", err
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	directory := filepath.Join(cache, "lccl-gpusim", fmt.Sprintf("%x", sum.Sum(nil)[:12]))
	path := filepath.Join(directory, d.Soname)
	if d != Driver {
		driver, err := Driver.Build()
		if err != nil {
			return "", err
		}
		flags = append(flags, driver)
	}
	return path, once(directory, path, func() error {
		compiler := exec.Command("g++", append(flags, "-o", path+".new")...)
		compiler.Dir = top
		if output, err := compiler.CombinedOutput(); err != nil {
			return fmt.Errorf("compiling %s: %w\n%s", d.Source, err, output)
		}
		return os.Rename(path+".new", path)
	})
}

// once calls create unless path exists, while no other process does.
func once(directory, path string, create func() error) error {
	if err := os.MkdirAll(directory, 0o755); err != nil {
		return err
	}
	lock, err := os.Open(directory)
	if err != nil {
		return err
	}
	defer lock.Close()
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(lock.Fd()), unix.LOCK_EX)
	}
	if err != nil {
		return err
	}
	// A child that another goroutine is starting may hold the descriptor for a moment.
	defer unix.Flock(int(lock.Fd()), unix.LOCK_UN) //nolint:errcheck // Closing unlocks too.
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	return create()
}

// hashSources hashes a file, and the module's files that it includes.
func hashSources(sum hash.Hash, top, path string, seen map[string]bool) error {
	seen[path] = true
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	fmt.Fprintf(sum, "%d %s", len(text), text)
	// Each rank of each test does this, and under the race detector a regexp would take half their time.
	for line := range strings.Lines(string(text)) {
		included, found := strings.CutPrefix(line, `#include "`)
		if !found {
			continue
		}
		included, _, _ = strings.Cut(included, `"`)
		for _, directory := range []string{filepath.Dir(path), top} {
			next := filepath.Join(directory, included)
			if _, err := os.Stat(next); err == nil && !seen[next] {
				if err := hashSources(sum, top, next, seen); err != nil {
					return err
				}
			}
		}
	}
	return nil
}
