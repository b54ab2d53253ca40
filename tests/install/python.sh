#!/usr/bin/env bash
# Installs a wheel in a new environment outside the checkout, trains the demo under both frameworks,
# and checks that uninstalling leaves nothing behind.
#
#     wheel.sh PYTHON WHEEL
set -euo pipefail

wheel=$(realpath "$2")
demo=$(realpath "$(dirname "$0")/../examples/digits.py")
room=$(mktemp -d)
trap 'rm -rf "$room"' EXIT
"$1" -m venv "$room/env"
cd "$room"
pip() { env/bin/python -m pip --quiet --disable-pip-version-check "$@"; }
pip install --no-compile "millstream[jax,tensorflow] @ file://$wheel" keras scikit-learn

expect() {
    echo "$1"
    grep -qE "$2" <<<"$1" || { echo "expected $2" >&2; exit 1; }
}
train() { MILLSTREAM_CACHE=off KERAS_BACKEND=$1 env/bin/python "$demo" | tail -n 1; }
learned='accuracy (9[7-9]|100)\.'
expect "$(train jax)" "$learned.*MillstreamDevice"
expect "$(train tensorflow)" "$learned.*device:MILL:0"
expect "$(env/bin/millstream devices)" '^cpu '

pip uninstall --yes millstream
expect "left: $(find env -iname '*millstream*')" '^left: $'
stock='import jax, tensorflow as tf; print(jax.default_backend(), tf.ones(1).device)'
expect "$(env/bin/python -c "$stock")" '^cpu .*CPU:0$'
