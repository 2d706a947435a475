#!/bin/bash
# Checks the last commit as a release, and leaves its sdist and manylinux wheel in dist/.
#
# The README's examples run outside the checkout, with no extra installed: from the wheel, the sdist and a git URL.
# The C is also compiled for Windows and macOS. That code is not linked or run.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'wait; rm -rf "$work"' EXIT
unset PYTHONPATH KBEST_SANITIZE KBEST_SIMD
export PIP_QUIET=1
tools=$work/tools/bin

check_install() (
    description=$1 source=$2
    cd "$(mktemp -d -p "$work")"
    python3 -m venv env
    source env/bin/activate
    pip install "$source"
    cp -r "$work/checkout/examples" .
    command=$(grep -m1 '^pip install \. && ' "$work/checkout/README.md")
    bash -c "${command#*&& }" >listing
    test -s listing
    sed -n '/^```python$/,/^```$/{/^```/!p}' "$work/checkout/README.md" | python - >/dev/null
    # Check that the files which the examples do not load are installed too.
    git -C "$work/checkout" ls-files kbest | grep -vE '\.(pyx|pxd|pxi|h)$' | (cd env/lib/python*/site-packages && xargs ls >/dev/null)
    python -c 'import platform, sys, kbest, numpy
print(f"ok: {sys.argv[1]} on Python {platform.python_version()}, NumPy {numpy.__version__}, {kbest.SIMD}")' "$description"
)

# This only checks that the commit builds, so it compiles without optimization.
check_git_url() (
    printf '#!/bin/sh\nexec %s "$@" -O0\n' "${CC:-cc}" >"$work/unoptimized-cc"
    chmod +x "$work/unoptimized-cc"
    export CC=$work/unoptimized-cc
    check_install "the git URL" "git+file://$root"
)

# Python's headers are this system's, with the sizes of Windows and without the headers that it lacks.
cross_compile() {
    target=$1 headers=$work/$1
    cp -rL "$("$tools/python" -c 'import sysconfig; print(sysconfig.get_path("include"))')" "$headers"
    if [[ $target == *windows* ]]; then
        sed -i -E 's/(define SIZEOF_LONG) 8/\1 4/; s/(define SIZEOF_WCHAR_T) 4/\1 2/; /define HAVE_SYS_SELECT_H/d' "$headers/pyconfig.h"
    fi
    for file in $(find "$work/source/build/c" -name '*.c'); do
        case $target:${file##*/} in
            aarch64*:avx*) continue ;;
            *:avx2.c) flags=(-DKBEST_LANES=4 -mavx2 -mfma) ;;
            *:avx512.c) flags=(-DKBEST_LANES=8 -mcpu=x86_64_v4) ;;
            *) flags=(-DKBEST_LANES=2) ;;
        esac
        "$tools/python" -m ziglang cc -target "$target" -c -O0 -g0 -fno-sanitize=undefined -Wno-everything \
            -Werror=implicit-function-declaration -Werror=incompatible-pointer-types -Werror=int-conversion \
            "${flags[@]}" -I"$headers" -I"$(dirname "$(find "$work/source/kbest" -name simd.h)")" "$file" -o "$headers/out.o"
    done
    echo "ok: the C compiles for $target"
}

git clone -q "$root" "$work/checkout"
python3 -m venv "$work/tools"
"$tools/pip" install build auditwheel patchelf ziglang
check_git_url &
git_url=$!

"$tools/python" -m build --sdist --outdir "$work/dist" "$work/checkout" >"$work/log" 2>&1 || { cat "$work/log"; exit 1; }
# Unpacking and `pip wheel` are what pip does to install an sdist. Run separately, they keep the C files and the wheel.
mkdir "$work/source"
tar xf "$work"/dist/*.tar.gz -C "$work/source" --strip-components=1
"$tools/pip" wheel --no-deps --wheel-dir "$work/built" "$work/source"
cross_compile x86_64-windows-gnu &
windows=$!

PATH=$tools:$PATH auditwheel repair --strip --wheel-dir "$work/dist" "$work"/built/*.whl
check_install "the sdist" "$work"/built/*.whl
check_install "the wheel" "$work"/dist/*.whl
cross_compile aarch64-macos
wait "$git_url"
wait "$windows"
mkdir -p "$root/dist"
cp -v "$work"/dist/* "$root/dist"
