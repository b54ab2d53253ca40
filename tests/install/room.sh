# Moves to an empty folder outside the checkout, which is removed at the end.
set -euo pipefail

checkout=$(realpath "$(dirname "$0")/../..")
room=$(mktemp -d)
trap 'rm -rf "$room"' EXIT
cd "$room"

expect() {
    echo "$1"
    grep -qE "$2" <<<"$1" || { echo "expected $2" >&2; exit 1; }
}
