#!/bin/sh
# Builds liblccl.so. Usage: build/lib.sh OUTPUT_PATH
set -eu

if [ $# -ne 1 ] || [ -z "$1" ] || [ -d "$1" ]; then
  echo "usage: $0 OUTPUT_PATH (a file, such as out/liblccl.so)" >&2
  exit 2
fi
if ! command -v go >/dev/null; then
  echo "lccl: its core is written in Go, but there is no go on PATH. Install Go 1.26 or later." >&2
  exit 1
fi

case $1 in
  /*) output=$1 ;;
  *) output=$PWD/$1 ;;
esac
scratch=$(mktemp -d)
trap 'rm -rf "$scratch" "$output.$$"' EXIT
trap 'exit 1' HUP INT TERM

# Without this, cgo's own exports and the runtime's would be part of the ABI.
echo '{ global: lccl_*; local: *; };' >"$scratch/exports"
# Go's runtime cannot be stopped, so dlclose must not unmap it: hence nodelete.
link="-Wl,-soname,liblccl.so -Wl,-z,nodelete -Xlinker \"--version-script=$scratch/exports\""

# Following the container's CPU limit would keep files open, and wake a thread every second.
# Preempting goroutines by signal would take SIGURG from the program, and interrupt its system
# calls. A //go:debug line cannot turn that off, so the linker sets all three.
settings=containermaxprocs=0,updatemaxprocs=0,asyncpreemptoff=1

# As in the Makefile: go-nvml would print pages of warnings.
export CGO_CFLAGS="${CGO_CFLAGS:--O2 -g -Wno-deprecated-declarations}"

CGO_ENABLED=1 go -C "$(dirname "$0")/.." build -buildmode=c-shared -trimpath -buildvcs=false \
  -ldflags="-w -X runtime.godebugDefault=$settings -extldflags '$link'" \
  -o "$scratch/liblccl.so" ./capi

# A rename, so that processes that have the old library mapped keep it whole.
mkdir -p "$(dirname "$output")"
install -m 755 "$scratch/liblccl.so" "$output.$$"
mv -f "$output.$$" "$output"
