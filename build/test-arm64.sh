#!/bin/sh
# Runs the tests of the kernels, and some of the engine's, for arm64 under qemu-user: the one on
# PATH, or else Debian's, unpacked under out/. It needs no root and registers nothing with binfmt.
# Usage: build/test-arm64.sh [kernels]   With that word, it runs only those.
set -eu

cd "$(dirname "$0")/.."
tests=$PWD/out/arm64

if ! QEMU=$(command -v qemu-aarch64 || command -v qemu-aarch64-static); then
  debian=$PWD/out/qemu
  if [ ! -d "$debian" ] && ! build/unpack-debian.sh "$debian" qemu-user; then
    echo "There is no qemu-aarch64 on PATH. Install qemu-user (Debian, Ubuntu, Fedora, Arch)." >&2
    exit 1
  fi
  QEMU=$debian/usr/bin/qemu-aarch64
  LD_LIBRARY_PATH=$debian/usr/lib/$(uname -m)-linux-gnu${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  export LD_LIBRARY_PATH
fi
export QEMU

mkdir -p "$tests"
# These are the settings of build/lint-go.sh, so that the two share what they compile.
GOARCH=arm64 CGO_ENABLED=0 go test -c -vet=off -o "$tests/" ./backends/lccl \
  ./backends/lccl/internal/kernels ./backends/lccl/internal/quantize

# Linux cannot start these programs by itself. Each gets a launcher, and is told that the launcher
# is its own name, so that a test can start copies of itself.
for name in kernels quantize lccl; do
  cat >"$tests/$name" <<'END'
#!/bin/sh
exec "$QEMU" -0 "$0" "$0.test" "$@"
END
  chmod +x "$tests/$name"
done

# run NAME FLAG... prints a line for each test, or all that went wrong.
run() {
  program=$tests/$1
  shift
  if ! "$program" -test.v -test.timeout=5m "$@" >"$program.log" 2>&1; then
    grep -v -e '^=== ' -e '--- PASS' "$program.log" >&2
    return 1
  fi
  grep '^--- ' "$program.log"
}

run quantize
if [ "${1:-}" = kernels ]; then
  run kernels
  exit
fi
run kernels &
kernels=$!
status=0
conformance='^TestConformance$/tiny|^TestConformanceAcrossHosts$/mixed'
processes='^TestProcessesSumAndLeakNothing$|^TestKilledRankIsNamedByEverySurvivor$/0/mixed'
slowest='^TestConformanceAcrossHosts$/mixed/^Every(Kind|Reduction)$'
run lccl -test.run="$conformance|$processes" -test.skip="$slowest" || status=1
wait "$kernels" || status=1
exit "$status"
