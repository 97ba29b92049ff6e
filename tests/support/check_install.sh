#!/usr/bin/env bash
# Installs the committed tree as a user would, with no extra flag, and runs two ranks on the result.
# The arguments choose among: pip git sdist uv. Each is a whole build. Run it by `make test-install`.
set -euo pipefail
tools=$(dirname "$(command -v uv)")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git clone --quiet . "$scratch/source"
cd "$scratch/source"
python -m venv "$scratch/env"
source "$scratch/env/bin/activate"
pip install --quiet "${TORCH:-torch==2.13.0}"
version() { python -c "import torch; print(torch.__version__)"; }
before=$(version)

[ $# -gt 0 ] || set -- pip git sdist uv
for way in "$@"; do
  SECONDS=0
  case $way in
    pip) pip install --quiet . ;;
    git) pip install --quiet --no-cache-dir "git+file://$PWD" ;;
    sdist)
      "$tools/python" -m build --sdist --outdir "$scratch/dist" . >/dev/null
      pip install --quiet --no-cache-dir "$scratch"/dist/*.tar.gz ;;
    uv) "$tools/uv" pip install --quiet . ;;
    *) echo "unknown way to install: $way" >&2; exit 2 ;;
  esac
  echo "$way: installed in $SECONDS s"
  [ "$(version)" = "$before" ]
  python -c "
import anyshard, torch
assert 'site-packages' in anyshard.__file__
assert anyshard.spawn(lambda: anyshard.comm.all_reduce(torch.ones(())).item(), 2) == [2, 2]"
  pip uninstall --quiet --yes anyshard
  git clean --quiet -fdx
done
