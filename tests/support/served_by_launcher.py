"""Makes the real launcher start the OpenAI-compatible test server, where there is no GPU.

The launcher is shown an empty list of patches, so the receipts that it gets are true.
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]


def install(folder):
    """Return the variables to set. Each server notes its pid in `folder`/pids."""
    (folder / "pids").mkdir(parents=True)
    run = f'PYTHONPATH="{_ROOT / "tests"}:$PYTHONPATH" exec "{sys.executable}" -m {__name__}'
    # launch_server.sh runs the launcher with the python3 that lies beside vllm.
    for name, role in (("vllm", "serve"), ("python3", "launch")):
        (folder / name).write_text(f'#!/bin/sh\n[ "$1" != -IS ] || exit 0\n{run} {role} "$@"\n')
        (folder / name).chmod(0o755)
    # Bash reads BASH_ENV when it starts, so this comes before whatever PATH a caller has set.
    (folder / "path.sh").write_text(f'PATH="{folder}:$PATH"\n')
    return {"BASH_ENV": str(folder / "path.sh"), "STAND_IN_PIDS": str(folder / "pids")}


def _launch(words):
    from glmpatch.host.exits import exit_code_of
    from glmpatch.serving import config, launcher, start

    config.PATCHES = ()
    launcher._knows_vllm = lambda: False  # An unknown vLLM gets no doctor.
    start.preflight.check_gpus = lambda *_: None
    sys.exit(exit_code_of(lambda: launcher.launch(words[words.index(launcher.__name__) + 1 :])))


def _serve(words):
    from support.openai_server import serving

    Path(os.environ["STAND_IN_PIDS"], str(os.getpid())).touch()
    if code := os.environ.get("STAND_IN_EXIT"):
        sys.exit(int(code))
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--port", type=int)
    with serving(parser.parse_known_args(words)[0].port, root=words[1], context=400) as server:
        # SIGUSR1 hangs generation, and leaves the port open.
        signal.signal(
            signal.SIGUSR1, lambda *_: setattr(server, "error", lambda *_: time.sleep(600))
        )
        time.sleep(600)


if __name__ == "__main__":
    {"launch": _launch, "serve": _serve}[sys.argv[1]](sys.argv[2:])
