# shellcheck shell=bash
# Extracts code blocks from the docs.

# block PAGE LANGUAGE N: prints the Nth fenced LANGUAGE block of PAGE, or fails.
block() {
  awk -v fence="\`\`\`$2" -v target_index="$3" '
    in_block && /^```$/ { found = 1; exit }
    in_block { print }
    $0 == fence && ++count == target_index { in_block = 1 }
    END { exit !found }' "$1" || { echo "$1 has no $2 block $3" >&2; return 1; }
}
