#!/usr/bin/env bash
# Runs Netlib's testers against the shim, on the device that MILLSTREAM_DEVICE names.
#
#     netlib.sh LIBRARY FOLDER [TESTER...]
#
# FOLDER is for their reports. A tester is a level and a type, such as 2d; the default is all twelve.
# NETLIB is the folder of Debian's libblas-test. If that is missing, the package is unpacked in FOLDER.
set -euo pipefail

library=$(realpath "$1")
mkdir -p "$2/lib"
cd "$2"
shift 2
testers=("$@")
[ $# -gt 0 ] || testers=({1,2,3}{s,d,c,z})

netlib=${NETLIB:-/usr/lib/$(uname -m)-linux-gnu/blas}
if [ ! -x "$netlib/xblat1s" ]; then
    apt-get download -qq libblas-test libgfortran5 libquadmath0
    for package in ./*.deb; do dpkg -x "$package" unpacked; done
    netlib=$PWD/unpacked/usr/lib/$(uname -m)-linux-gnu/blas
fi
ln -sf "$library" lib/libblas.so.3
export LD_LIBRARY_PATH=$PWD/lib:$netlib/..${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

failed=0
for tester in "${testers[@]}"; do
    level=${tester:0:1} type=${tester:1}
    program=$netlib/xblat$tester report=${type}blat$level.out input=$netlib/${type}blat$level.in
    rm -f "$report" "bindings-$tester".*
    [ "$level" != 1 ] || input=/dev/null
    status=0
    LD_BIND_NOW=1 LD_DEBUG=bindings LD_DEBUG_OUTPUT=bindings-$tester \
        "$program" <"$input" >"$tester.log" 2>&1 || status=$?
    touch "$report"
    cat "$tester.log" >>"$report"

    # Each routine that the tester names must have been bound to the shim, and must have passed.
    bound=$(cat "bindings-$tester".* | grep -F "binding file $program " |
        grep "symbol \`[a-z][a-z0-9]*_'" | grep -v xerbla_)
    ours=$(grep -cF " to $PWD/lib/libblas.so.3 " <<<"$bound" || true)
    rm -f "bindings-$tester".*
    passed=$(grep -cE -- '- PASS -|PASSED THE COMPUTATIONAL TESTS' "$report" || true)
    exits=$(grep -c 'PASSED THE TESTS OF ERROR-EXITS' "$report" || true)
    [ "$level" != 1 ] || exits=$ours
    if [ "$status $ours $passed $exits" = "0 $(wc -l <<<"$bound") $ours $ours" ] &&
        ! grep -qE 'FAIL|FATAL|SUSPECT|\*\*\*' "$report"; then
        echo "xblat$tester: all $ours routines passed"
    else
        echo "xblat$tester: FAILED, with $passed of $ours routines passing: see $PWD/$report"
        failed=1
    fi
done
exit $failed
