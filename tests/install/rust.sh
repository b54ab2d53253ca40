#!/usr/bin/env bash
# Installs the command, and runs the first example of docs/rust.md in a new crate.
#
#     rust.sh URL
source "$(dirname "$0")/room.sh"

export CARGO_TARGET_DIR=$room/target MILLSTREAM_CACHE=off
cargo install --quiet --locked --root . --git "$1" millstream-cli
expect "$(bin/millstream devices)" '^cpu '
bin/millstream run --check "$checkout/crates/wgpu/tests/schedules/products.mill"

cargo new --quiet --vcs none user
cd user
cargo add --quiet millstream --git "$1"
cat >src/main.rs <<END
fn main() -> Result<(), Box<dyn std::error::Error>> {
$(awk '/^```$/ && inside { exit } inside; /^```rust/ { inside = 1 }' "$checkout/docs/rust.md")
println!("{:?}", c.to_vec()?);
Ok(())
}
END
expect "$(cargo run --quiet)" '3.5, 5.0, 7.5, 11.0'
