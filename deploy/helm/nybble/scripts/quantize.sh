# The quantize Job. $0 is the path that the servers load, and the arguments are those of `nybble quantize`.
# $0 becomes a link to a folder that is named after the content of the files among the arguments.
set -eu

digests() {
    for argument in "$@"; do
        path=${argument#--*=}
        if [ -e "$path" ]; then
            find -L "$path" -name '.*' ! -path "$path" -prune -o -type f -exec sha256sum {} + | sort
        fi
    done
}

output=$0-$(digests "$@" | sha256sum | cut -c 1-10)
if [ ! -f "$output/nybble.json" ]; then
    if [ -n "${GAVE_UP_GPU:-}" ]; then
        echo "The earlier output is gone, or an input has changed. Quantizing on the CPU." >&2
        echo "To go on with a GPU, delete this Job and repeat the upgrade." >&2
    fi
    nybble quantize --output "$output" "$@"
fi
if [ -f "$0/nybble.json" ] && [ "$(readlink "$0")" != "${output##*/}" ]; then
    echo "An input has changed. Restart the pods that are running, so that they load the new copy." >&2
fi
ln -sfn "${output##*/}" "$0"
