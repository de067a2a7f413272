# shellcheck shell=sh
# Sourced by the scripts in this directory: finds the checkout, and puts what setup.sh installs on PATH.

root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
tools=$root/.tools
PATH=$tools/bin:$tools/venv/bin:$PATH
export PATH
export MACOSX_DEPLOYMENT_TARGET=11.0

# shellcheck disable=SC2034 # read by the scripts that source this one
case $(uname -s) in
Darwin) library=$root/target/release/libtinymemmgr.dylib ;;
*) library=$root/target/release/libtinymemmgr.so ;;
esac

has() {
    command -v "$1" >/dev/null 2>&1
}

is_mac() {
    [ "$(uname -s)" = Darwin ]
}

fail() {
    echo "$(basename -- "$0"): $*" >&2
    exit 1
}

# Prints the directory in which cargo leaves the products of the profile $1.
get_profile_directory() {
    if [ "$1" = dev ]; then echo debug; else echo "$1"; fi
}

# Builds the package $1 for macOS with the profile $2, and puts its file $3 into the directory $4.
build_universal() {
    product=$(get_profile_directory "$2")/$3
    if is_mac; then
        cargo build -p "$1" --profile "$2" --target x86_64-apple-darwin --target aarch64-apple-darwin
        lipo -create -output "$4/$3.new" \
            "target/x86_64-apple-darwin/$product" "target/aarch64-apple-darwin/$product"
    else
        cargo zigbuild -p "$1" --profile "$2" --target universal2-apple-darwin
        cp "target/universal2-apple-darwin/$product" "$4/$3.new"
    fi
    # macOS kills a process whose signed file has been overwritten in place.
    # An unchanged library keeps its date, or the command that carries it would be built again.
    if cmp -s "$4/$3.new" "$4/$3"; then rm "$4/$3.new"; else mv -f "$4/$3.new" "$4/$3"; fi
}
