#!/usr/bin/env bash
# Shows that replay_cases, whose path is $1, fails on wrong expectations and explains bad files and flags.
set -euo pipefail
replay=$1
file=$(mktemp)
trap 'rm -f "$file"' EXIT

tensor() { echo "{\"$1\":{\"dtype\":\"float64\",\"shape\":[2],\"data\":[$2]}}"; }
square='"name":"square","inputs":'$(tensor x 1,3)',"steps":[{"op":"mul","in":["x","x"],"out":["y"],"attrs":{}}]'
good="{$square,\"outputs\":$(tensor y 1,9),\"seeds\":$(tensor y 1,1),\"grads\":$(tensor x 2,6)"
good+=",\"second_grads\":$(tensor x 4,12)}"
layout='{"name":"layout","mesh":[1],"inputs":{"x":{"dtype":"float32","shape":[2,2],"placements":["S1"]}},'
layout+='"steps":[{"op":"relu","in":["x"],"out":["y"]}],"placements":{"y":["S1"]}}'

# expect STATUS WORDS CONTENTS [FLAGS...]
expect() {
  local status=0 output
  printf '%s' "$3" >"$file"
  output=$("$replay" "$file" "${@:4}" 2>&1) || status=$?
  [[ $status == "$1" && $output == *"$2"* ]] && return
  echo "expected status $1 and \"$2\", but got status $status and: $output" >&2
  exit 1
}

expect 0 "2 passed, 0 failed, 0 skipped" $'\xEF\xBB\xBF'"$good"$'\r\n\r\n'"$layout"
expect 0 "1 passed, 0 failed, 1 skipped" "$good"$'\n'"$layout" --mesh=1x1
expect 0 "1 passed, 0 failed, 0 skipped" "$good"$'\n'"$layout" --filter='^squ'
expect 0 "forward mul" "$good" --v=3

expect 1 "output y: element 1 is 9, not 9.0000001" "${good/1,9/1,9.0000001}"
expect 1 "gradient of x: element 0 is 2, not 2.5" "${good/2,6/2.5,6}"
expect 1 "second gradient of x: element 1 is 12, not 11" "${good/4,12/4,11}"
expect 1 "y is placed [S1], not [S0]" "${layout/\"y\":\[\"S1/\"y\":[\"S0}"
expect 1 "the steps threw no error" "{$square,\"error\":true}"
expect 1 "unknown op cube" "{${square/mul/cube},\"error\":true}"
expect 1 "1 passed, 1 failed, 0 skipped" "${good/mul/cube}"$'\n'"$good"

expect 1 "$file:2: " "$good"$'\n{"name":'
expect 1 "one number for each element" "${good/1,9/1}"
expect 1 "exactly one of" "{$square}"
expect 1 "holds no cases" ""
expect 1 "needs 4 ranks" "$good" --mesh=2x2
expect 1 "sizes joined by x" "$good" --mesh=2x
expect 1 "must be cpu or cuda" "$good" --device=tpu
expect 1 "not a regular expression" "$good" --filter='('
expect 1 "Unknown command line flag" "$good" --mess=1
