# shellcheck shell=bash
# Puts the programs of $BUILD, by default the release build, on the PATH, and makes a folder $scratch.

build=$(realpath -m "${BUILD:-${CARGO_TARGET_DIR:-$(dirname "${BASH_SOURCE[0]}")/../target}/release}")
if [[ ! -x $build/ofi-mtl || ! -x $build/ofi-mtl-benches ]]; then
    echo "$0: $build lacks the programs; run 'cargo build --release -p ofi-mtl-cli -p ofi-mtl-benches'" >&2
    exit 2
fi
PATH=$build:$PATH
export FI_TCP_IFACE=${FI_TCP_IFACE:-lo} FI_NET_IFACE=${FI_NET_IFACE:-lo} FI_SOCKETS_IFACE=${FI_SOCKETS_IFACE:-lo}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# need PROGRAM, which is also the name of its Debian package.
need() {
    command -v "$1" >/dev/null || {
        echo "$0: $1 is missing; install it, as with 'apt-get install $1'" >&2
        exit 2
    }
}
