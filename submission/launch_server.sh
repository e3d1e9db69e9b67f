#!/usr/bin/env bash
# Serves GLM-5.2 NVFP4 with vLLM and glmpatch.
#
#   PORT=8000 MODEL_PATH=/models/GLM-5.2-NVFP4 bash launch_server.sh [vllm serve arguments]
#
# This only finds Python and the packages. --help describes the launcher.
set -euo pipefail

here=$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")
root=$(dirname -- "$here")
path=$here
if [[ $here == *:* ]]; then
  echo "glmpatch: PYTHONPATH cannot hold a path with a colon. Move $here." >&2
  exit 1
fi

# A checkout runs its own code, even if `glmpatch bundle` has put a copy here.
if [[ ${here##*/} == submission && -d $root/kernels/glmpatch_kernels ]]; then
  path=$here:$root:$root/kernels
  if ! command -v vllm >/dev/null && [[ -x $root/.venv/bin/vllm ]]; then
    PATH=$root/.venv/bin:$PATH
  fi
elif [[ -f $root/../../../../pyvenv.cfg ]]; then  # a wheel, in a venv that may not be active
  venv=$(readlink -f -- "$root/../../../..")
  [[ ! -x $venv/bin/vllm ]] || PATH=$venv/bin:$PATH
fi

# The checks must see the same packages as the server, so take vllm's Python, or the one beside it.
python=python3
if vllm=$(command -v vllm); then
  beside=$(dirname -- "$(readlink -f -- "$vllm")")/python3
  [[ ! -x $beside ]] || python=$beside
  first=$(head -n 1 -- "$vllm" | tr -d '\0') || true
  if [[ $first =~ ^#!(/.*/python[0-9.]*)$ && -x ${BASH_REMATCH[1]} ]]; then
    python=${BASH_REMATCH[1]}
  fi
fi
if ! "$python" -IS -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "glmpatch: this needs Python 3.11 or later, which $python is not. Install vLLM for one." >&2
  exit 1
fi

# sitecustomize.py comes first, so every Python process below this one activates glmpatch.
export PYTHONPATH=$path${PYTHONPATH:+:$PYTHONPATH}
exec "$python" -P -m glmpatch.serving.launcher "$@"
