#!/usr/bin/env bash
# Builds the C++ and Java clients of examples/clients and checks them against Python. Arguments go to pytest.
# What is missing is installed from conda-forge and Maven Central into .cache/clients, with no need for root.
#
#   PYTHON        a Python that has this package, its text, images and onnx extras and pytest (default: .venv/bin/python)
#   MODEL_FOLDER  a model/ folder to check (default: small ones, trained on the spot)
#   LIBTORCH      a libtorch to build against (default: conda-forge's 2.7.1)
set -euo pipefail

fail() {
    echo "tests/clients/run.sh: $*" >&2
    exit 1
}

has() { command -v "$1" >/dev/null; }

absolute() { (cd "$1" 2>/dev/null && pwd) || fail "$2 is '$1', which is not a folder."; }

# conda_environment FOLDER PACKAGE...
conda_environment() {
    local folder=$1 installer
    shift
    [[ $(cat "$folder/.installed" 2>/dev/null) == "$*" ]] && return
    installer=$(command -v micromamba || command -v mamba || command -v conda) ||
        fail "these are missing: $*. Put micromamba, mamba or conda on PATH, and they are installed for you."
    echo "Installing $*"
    rm -rf "$folder"
    "$installer" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge "$@"
    echo "$*" >"$folder/.installed"
}

# logged NAME COMMAND...: shows the command's output only if it fails.
logged() {
    local log=$cache/$1.log
    shift
    "$@" >"$log" 2>&1 || {
        cat "$log" >&2
        fail "this failed: $*"
    }
}

has_jdk_17() { has javac && [[ $(javac -version 2>&1) =~ javac\ ([0-9]+) ]] && ((BASH_REMATCH[1] >= 17)); }

root=$(cd "$(dirname "$0")/../.." && pwd)
cache=$root/.cache/clients
python=${PYTHON:-$root/.venv/bin/python}
has "$python" || fail "there is no Python at '$python'. Run 'make test-clients', or set PYTHON."
if [[ -n ${MODEL_FOLDER:-} ]]; then
    MODEL_FOLDER=$(absolute "$MODEL_FOLDER" MODEL_FOLDER)
fi
case "$(uname -s)-$(uname -m)" in
Linux-x86_64) djl_platform=linux-x86_64 javacpp_platform=linux-x86_64 ;;
Darwin-arm64) djl_platform=osx-aarch64 javacpp_platform=macosx-arm64 ;;
*) fail "the Java clients are set up for Linux on x86_64 and macOS on arm64, not for $(uname -sm)." ;;
esac
mkdir -p "$cache"

has "${CXX:-c++}" || fail "there is no C++ compiler. Install g++ or clang++ with your system's packages, or set CXX."
tools=()
has cmake || tools+=(cmake)
has make || tools+=(make)
has mvn || tools+=(maven)
has_jdk_17 || tools+=(openjdk=17)
if ((${#tools[@]})); then
    conda_environment "$cache/tools" "${tools[@]}"
    export PATH=$cache/tools/bin:$PATH
    [[ ! -d $cache/tools/lib/jvm ]] || export JAVA_HOME=$cache/tools/lib/jvm
fi
if [[ -n ${LIBTORCH:-} ]]; then
    libtorch=$(absolute "$LIBTORCH" LIBTORCH)
else
    libtorch=$cache/libtorch
    conda_environment "$libtorch" "libtorch=2.7.1=cpu_generic*" zlib
fi

echo "Building the clients"
# CMake would go on using the libtorch that it found first.
build=$cache/cpp-$(cksum <<<"$libtorch $root" | cut -d' ' -f1)
logged cmake cmake -S "$root/examples/clients/cpp" -B "$build" -DCMAKE_PREFIX_PATH="$libtorch"
logged cpp cmake --build "$build"
export MAVEN_OPTS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC ${MAVEN_OPTS:-}" # For a quick start.
maven=(mvn --batch-mode -Dmaven.repo.local="$cache/maven" compile)
logged onnxruntime "${maven[@]}" --file "$root/examples/clients/onnxruntime"
logged djl "${maven[@]}" --file "$root/examples/clients/djl" -Dplatform=$djl_platform
logged photos "${maven[@]}" --file "$root/examples/clients/photos" -Dplatform=$djl_platform
logged javacpp "${maven[@]}" --file "$root/examples/clients/javacpp" -Dplatform=$javacpp_platform

# The files' names keep a plain `pytest` from collecting them.
CPP_CLIENT=$build/classify "$python" -m pytest -q "$root"/tests/clients/check_*.py "$@"
