# Sourced by the other scripts. Sets `root` and `python`, and installs the project into a virtual
# environment if that is missing or its requirements have changed. The tools for tests come only with
# the argument --for-tests.
#
#   FSDP_DP_VENV     where the environment lies (default: .venv in the project)
#   FSDP_DP_PYTHON   an interpreter that already has the requirements: nothing is installed

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if [[ -n ${FSDP_DP_PYTHON:-} ]]; then
  python=$FSDP_DP_PYTHON
  export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
else
  venv=${FSDP_DP_VENV:-$root/.venv}
  python=$venv/bin/python
  extras=hf stamp=$venv/.installed
  if [[ ${1:-} == --for-tests ]]; then
    extras=hf,lightning,qlora,trl,dev stamp=$venv/.installed-for-tests
  fi
  wanted=$({ echo "$root"; cat "$root/pyproject.toml" "$root/launch/requirements.txt"; } | cksum)
  if [[ ! -x $python || $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
    if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
      echo "fsdp-dp needs Python 3.11 or later as python3; install it and run this again" >&2
      exit 2
    fi
    echo "Installing into $venv. This takes a few minutes, once." >&2
    rm -f "$venv/.installed" "$venv/.installed-for-tests" # neither describes what is there now
    [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
    "$python" -m pip install --quiet --no-compile --requirement "$root/launch/requirements.txt" >&2
    "$python" -m pip install --quiet --no-compile --editable "$root[$extras]" >&2
    "$python" -m compileall -qq -j0 "$venv/lib" >/dev/null 2>&1 || true # pip uses one core
    echo "$wanted" | tee "$stamp" >"$venv/.installed"
  fi
fi
