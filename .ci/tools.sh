# Installs the tools that checks need, once, under $TOOLS. Source it from the repository root.

TOOLS="${RAINCHECK_CI_TOOLS:-$HOME/.cache/raincheck-ci}"
BIN="${CARGO_TARGET_DIR:-$PWD/target}/debug"
export PATH="$TOOLS/python/bin:$PATH:$TOOLS/conda/bin"

# need_apt PACKAGE...
need_apt() {
  dpkg -s "$@" >/dev/null 2>&1 && return
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >/dev/null
}

# need_conda PROGRAM..., each from the conda-forge package of that name
need_conda() {
  local program subcommand
  for program; do
    command -v "$program" >/dev/null && continue
    if [ -d "$TOOLS/conda" ]; then subcommand=install; else subcommand=create; fi
    micromamba "$subcommand" -q -y -c conda-forge -p "$TOOLS/conda" "$program"
  done
}

# need_pip PACKAGE...
need_pip() {
  [ -d "$TOOLS/python" ] || python3 -m venv "$TOOLS/python"
  "$TOOLS/python/bin/pip" install -q --disable-pip-version-check "$@"
  hash -r
}

# lint_python FILE..., with any generated modules on MYPYPATH
lint_python() {
  need_pip grpcio mypy ruff types-grpcio
  ruff check --no-cache --line-length 100 --select E,F,B,ANN,UP --ignore ANN401 "$@"
  ruff format --no-cache --line-length 100 --check "$@"
  mypy --strict --ignore-missing-imports --cache-dir "$TOOLS/mypy" "$@"
}
