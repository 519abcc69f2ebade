#!/bin/sh
# Gathers all that the tests on a real GPU need into FOLDER, and archives it as FOLDER.tar.xz.
# Usage: build/pack-gpu.sh PYTHON FOLDER
set -eu

if [ $# -ne 2 ]; then
  echo "usage: $0 PYTHON FOLDER" >&2
  exit 2
fi
python=$1
pack=$2
largest=$((50 << 20))

mkdir -p "$(dirname "$pack")"
mkdir "$pack" "$pack/python" "$pack/gpu_pack"
"$python" build/make_wheel.py "$pack"
"$python" -m zipfile --extract "$pack"/lccl-*.whl "$pack/site"
rm "$pack"/lccl-*.whl
cp build/test_gpu.py "$pack"
cp build/gpu_pack/*.py "$pack/gpu_pack"
cp examples/experts.py python/tests/gpu_rank.py python/tests/models.py python/tests/oracle.py \
  python/tests/*_checks.py "$pack/python"

# A report on other sources is not resumed.
sources=$(find . \( -name '.?*' -o -name site-packages -o -name __pycache__ -o -path ./out -o \
  -path ./dist \) -prune -o -type f -print0 | LC_ALL=C sort -z | xargs -0 cat | sha256sum | cut -c1-12)
printf '{"format": 1, "lccl": "%s", "sources": "%s"}\n' "$(build/version.sh)" "$sources" >"$pack/pack.json"

packages=$(build/gpu-packages.sh)
for package in $packages; do
  folder=${package#lccl/}
  case $folder in
    capi | examples) continue ;; # Their tests build programs with Go.
  esac
  # With -trimpath and as PIE, these share what was compiled for the library.
  go test -c -trimpath -buildmode=pie -vet=off -ldflags='-s -w' -o "$pack/go/$folder/tests" "./$folder"
  if [ -d "$folder/testdata" ]; then
    cp -R "$folder/testdata" "$pack/go/$folder"
  fi
done

# The programs have much in common, which a dictionary that spans several of them finds.
XZ_OPT=--lzma2=preset=0,dict=64MiB tar -cJf "$pack.tar.xz" -C "$(dirname "$pack")" "$(basename "$pack")"
size=$(wc -c <"$pack.tar.xz")
if [ "$size" -gt "$largest" ]; then
  echo "$pack.tar.xz has $size bytes, and must not have more than $largest" >&2
  exit 1
fi
echo "$pack.tar.xz has $((size >> 20)) MiB. Unpack it on a host with a GPU, and run its test_gpu.py."
