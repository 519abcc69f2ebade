#!/bin/sh
# Checks the Go code of every module. Usage: build/lint-go.sh ABSOLUTE_PATH_OF_GOLANGCI_LINT
set -eu

linter=$1
cd "$(dirname "$0")/.."
root=$PWD
# In a cache that two clones share, one gets the findings, and the paths, of the other.
export GOLANGCI_LINT_CACHE="$root/out/lint-cache"
# For examples/gorgonia.
export C_INCLUDE_PATH="$root/out/nvidia/cuda12"
# For the PTX, which is generated in a copy.
export LCCL_TEST_NVIDIA="${LCCL_TEST_NVIDIA:-$root/out/nvidia}"

# This shares the dependencies that were compiled for the library. But cgo's output names its clone,
# so our own packages get a flag, -D, that changes nothing but their key in Go's cache.
# The linter reads only their types, so they are not optimised.
shared="$(go env GOFLAGS) -trimpath -buildmode=pie"
own="'-gcflags=lccl/...=-N -l -dwarf=false -D=$(echo "$root" | cksum | cut -d' ' -f1)'"

find . \( -name '.?*' -o -path ./out \) -prune -o -name go.mod -print | while read -r module; do
  echo "golangci-lint in $(dirname "$module")"
  (cd "$(dirname "$module")" && GOFLAGS="$shared $own" "$linter" run --config "$root/.golangci.yml" ./...)
done

echo "go vet for arm64"
# The packages that need cgo are left out: they would need a C cross-compiler.
# One that has a file for builds without cgo does not need it.
cgo=$(CGO_ENABLED=1 go list -f '{{if and .CgoFiles (not .IgnoredGoFiles)}}{{.ImportPath}}{{end}}' ./... |
  paste -sd'|')
listing=$(GOARCH=arm64 CGO_ENABLED=0 go list -e -test -f '{{.ImportPath}} {{join .Deps " "}} ' ./...)
needy=$(echo "$listing" | grep -E "(^| )($cgo) " | sed -E 's/(_test|\.test)? .*//')
GOARCH=arm64 CGO_ENABLED=0 go list -e ./... | grep -vxF "$needy" |
  GOARCH=arm64 CGO_ENABLED=0 xargs go vet

echo "go generate, in a copy"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/found"
# Only sources are copied: tests that run meanwhile make and remove other files.
git ls-files -z --cached --others --exclude-standard |
  tar -c --null --files-from=- --ignore-failed-read | tar -x -C "$scratch/found"
cp -a "$scratch/found" "$scratch/generated"
# One generator is a test, which the linter has vetted.
GOFLAGS="$shared -vet=off" go -C "$scratch/generated" generate ./...
if ! (cd "$scratch" && diff -ru --no-dereference found generated); then
  echo "Generated files are out of date: run go generate ./..." >&2
  exit 1
fi
