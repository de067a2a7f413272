#!/bin/sh
# Starts a program, or a macOS .app bundle, with tinymemmgr. Keep it next to the library.
#
#   tinymemmgr-run.sh [NAME=value...] PROGRAM [arguments]
#   "/full/path/tinymemmgr-run.sh" %command%      (as a Steam launch option)
#
# Names here start with tmm_, so that they replace nothing in the program's environment.

print_warning() { printf 'tinymemmgr: %s\n' "$1" >&2; }

# Prints the CFBundleExecutable of the outermost dictionary, ignoring comments.
# plutil turns a property list of any form or encoding into plain XML.
read_executable_name() {
    { plutil -convert xml1 -o - "$1" || LC_ALL=C tr -d '\000' <"$1"; } 2>/dev/null | LC_ALL=C awk '
        BEGIN { RS = "<" }
        /^!--/ || in_comment { in_comment = !/-->/; next }
        /^dict[ \t\r\n]*>/ { depth++ }
        /^\/dict/ { depth-- }
        is_next && sub(/^string>/, "") { name = $0 }
        !/^\/key/ { is_next = depth == 1 && $0 == "key>CFBundleExecutable" }
        END { print name }' |
        LC_ALL=C sed "s/&apos;/'/g; s/&quot;/\"/g; s/&lt;/</g; s/&gt;/>/g; s/&amp;/\\&/g"
}

# Prints the executable of the bundle $1. If Info.plist names none, it has the bundle's own name.
find_executable() (
    tmm_name=$(read_executable_name "$1/Contents/Info.plist")
    [ "$tmm_name" ] || { tmm_name=${1##*/} && tmm_name=${tmm_name%.*}; }
    for tmm_directory in "$1/Contents/MacOS" "$1/Contents" "$1"; do
        [ -f "$tmm_directory/$tmm_name" ] && printf '%s' "$tmm_directory/$tmm_name" && exit
    done
    exit 1
)

# Prints the directory of this script, or of a symlink to it that is next to the library $1.
find_own_directory() (
    tmm_path=$0
    while CDPATH='' cd -P -- "$(dirname -- "$tmm_path")" && [ ! -f "$1" ] && [ -L "${tmm_path##*/}" ]; do
        tmm_path=$(readlink "./${tmm_path##*/}")
    done
    pwd
)

# Prints the list $1, split at the characters $2, with no empty or repeated entry and none of ours.
list_other_libraries() (
    set -f
    IFS=$2 tmm_list=
    for tmm_entry in $1; do
        case $tmm_entry in '' | libtinymemmgr.* | */libtinymemmgr.*) continue ;; esac
        case :$tmm_list: in *:"$tmm_entry":*) continue ;; esac
        tmm_list=${tmm_list:+$tmm_list:}$tmm_entry
    done
    printf '%s' "$tmm_list"
)

# Prints a path to $1 without the characters $2, which a loader's list has no way to quote.
get_preload_path() {
    case $1 in *[$2]*) ;; *) printf '%s' "$1" && return ;; esac
    tmm_directory=/tmp/tinymemmgr-$(id -u)
    mkdir -m 755 "$tmm_directory" 2>/dev/null
    [ "$(find "$tmm_directory" -prune -type d -user "$(id -u)" ! -perm -020 ! -perm -002)" ] || return
    tmm_directory=$tmm_directory/link-$(printf '%s' "$1" | cksum | tr ' ' -)
    mkdir -m 755 "$tmm_directory" 2>/dev/null
    ln -s "$1" "$tmm_directory" 2>/dev/null
    [ "$(readlink "$tmm_directory/${1##*/}")" = "$1" ] && printf '%s' "$tmm_directory/${1##*/}"
}

# Prints the architectures of the Mach-O file $1. A truncated slice is omitted.
list_slices() (
    [ -f "$1" ] || exit
    tmm_size=$(($(wc -c <"$1")))
    # The header, in words of four bytes.
    # shellcheck disable=SC2046 # a list of words
    set -- $(od -An -v -tx1 -N 128 <"$1" | tr -d ' \n' | fold -w 8)
    print_architecture() {
        case $1 in
            01000007* | 07000001*) echo x86_64 ;;
            0100000c??000002 | 0c00000102*) echo arm64e ;;
            0100000c* | 0c000001*) echo arm64 ;;
        esac
    }
    [ "$1" = cffaedfe ] && print_architecture "$2$3"
    [ "$1" = cafebabe ] && [ $# = 32 ] || exit
    tmm_remaining=$((0x$2))
    shift 2
    while [ $((tmm_remaining -= 1)) -ge 0 ] && [ $# -gt 0 ]; do
        [ $((0x$3 + 0x$4)) -gt "$tmm_size" ] || print_architecture "$1$2"
        shift 5
    done
)

has_slice() { list_slices "$1" 2>/dev/null | grep -qx "$2"; }

is_sysctl_set() { [ "$(PATH=$PATH:/usr/sbin sysctl -n "$1" 2>/dev/null)" = 1 ]; }

# Whether we run under Rosetta, although every library in the list $1 could run natively.
can_leave_rosetta() (
    is_sysctl_set sysctl.proc_translated || exit
    set -f
    IFS=:
    for tmm_entry in $1; do (unset IFS && has_slice "$tmm_entry" arm64) || exit; done
)

# Prints the architecture that the program $1 will run as, with the libraries in the list $2.
select_architecture() {
    if ! is_sysctl_set hw.optional.arm64; then
        echo x86_64
    elif has_slice "$1" arm64e; then
        echo arm64e
    elif ! has_slice "$1" x86_64; then
        echo arm64
    elif has_slice "$1" arm64 && { ! is_sysctl_set sysctl.proc_translated || can_leave_rosetta "$2"; }; then
        echo arm64
    else
        echo x86_64
    fi
}

# Prints why dyld would refuse the library $1 on the architecture $2, and so kill the program.
# Apple's programs ignore inserted libraries, so none can serve as a test.
check_dylib() {
    # The flag 0x40 stands for the user's approval.
    case $(xattr -p com.apple.quarantine "$1" 2>/dev/null) in
        '' | ??[4-7c-f]?\;*) ;;
        *) echo "it is in quarantine" && return ;;
    esac
    if ! has_slice "$1" "$2"; then
        echo "it has no whole slice for $2"
    elif [ "$2" = arm64 ] && ! codesign --verify --architecture arm64 "$1" 2>/dev/null; then
        echo "its signature is not valid"
    fi
}

# Prints the error, if any, of a shell that preloads the library $1 in an empty environment.
check_preload() {
    # shellcheck disable=SC2016 # for the inner shell
    tmm_output=$(exec 2>&1 && env -i "LD_PRELOAD=$1" /bin/sh -c 'echo "$(echo works)"' || echo "status $?")
    [ "$tmm_output" = works ] || printf 'a test shell failed: %s\n' "$tmm_output" | head -n 1
}

is_assignment() { case ${1%%=*} in "$1" | '' | [0-9]* | *[!A-Za-z0-9_]*) return 1 ;; esac; }

# The assignments are exported last, so that they do not affect the tools that this script runs.
[ "$1" = -- ] && shift
tmm_program='' tmm_search_path=$PATH tmm_preload=$LD_PRELOAD tmm_inserted=$DYLD_INSERT_LIBRARIES
for tmm_argument; do
    case $tmm_argument in
        PATH=*) tmm_search_path=${tmm_argument#*=} ;;
        LD_PRELOAD=*) tmm_preload=${tmm_argument#*=} ;;
        DYLD_INSERT_LIBRARIES=*) tmm_inserted=${tmm_argument#*=} ;;
    esac
    is_assignment "$tmm_argument" || { tmm_program=$tmm_argument && break; }
done
[ "$tmm_program" ] || { print_warning "usage: $0 [NAME=value...] PROGRAM [arguments]" && exit 2; }

if [ -d "$tmm_program/Contents" ]; then
    tmm_bundle=$(CDPATH='' cd -- "$tmm_program" && pwd)
    tmm_program=$(find_executable "$tmm_bundle") ||
        { print_warning "the Info.plist of $tmm_bundle names no file" && exit 126; }
fi

case $(uname) in
    Darwin) tmm_library=libtinymemmgr.dylib tmm_special=: ;;
    *) tmm_library=libtinymemmgr.so tmm_special=': $' ;;
esac
tmm_library=$(find_own_directory "$tmm_library")/$tmm_library
tmm_reason=
if [ ! -f "$tmm_library" ]; then
    tmm_reason="there is no such file"
elif ! tmm_entry=$(get_preload_path "$tmm_library" "$tmm_special"); then
    tmm_reason="the loader cannot take its path"
elif [ "${tmm_library##*.}" = dylib ]; then
    tmm_list=$(list_other_libraries "$STEAM_DYLD_INSERT_LIBRARIES:$tmm_inserted" :)
    tmm_list=${tmm_list:+$tmm_list:}$tmm_entry
    tmm_architecture=$(select_architecture "$(PATH=$tmm_search_path && command -v -- "$tmm_program")" "$tmm_list")
    tmm_reason=$(check_dylib "$tmm_library" "$tmm_architecture")
else
    tmm_list=$(list_other_libraries "$tmm_preload" ': ')
    tmm_list=$tmm_entry${tmm_list:+:$tmm_list}
    tmm_reason=$(check_preload "$tmm_entry")
fi

tmm_arch=
if [ "$tmm_reason" ]; then
    print_warning "the program starts without $tmm_library: $tmm_reason"
    # The system's shell has dropped the variable, and Steam's overlay with it.
    tmm_list=$(list_other_libraries "$STEAM_DYLD_INSERT_LIBRARIES:$tmm_inserted" :)
elif [ "${tmm_library##*.}" = dylib ] && can_leave_rosetta "$tmm_list"; then
    tmm_arch=$(command -v arch)
fi
while is_assignment "$1"; do
    [ "${1%%=*}" = DYLD_INSERT_LIBRARIES ] || export "${1?}"
    shift
done
shift

# Only the final command gets the list, since dyld could kill one of Apple's programs for it.
if [ "$tmm_arch" ]; then
    exec "$tmm_arch" -arm64 -x86_64 -e "DYLD_INSERT_LIBRARIES=$tmm_list" "$tmm_program" "$@"
elif [ -z "$tmm_reason" ] && [ "${tmm_library##*.}" = so ]; then
    export LD_PRELOAD="$tmm_list"
elif [ "$tmm_list" ]; then
    export DYLD_INSERT_LIBRARIES="$tmm_list"
fi
exec "$tmm_program" "$@"
