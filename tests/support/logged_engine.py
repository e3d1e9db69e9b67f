"""In an engine's place under `bench.engines`: it logs when it loads and when it is timed."""

import os
import time
from pathlib import Path


def measure(model, name, events):
    assert Path(model, "config.json").exists()
    for phase, result in (("loading", None), ("timing", (name, os.environ["GLMPATCH"]))):
        for event in ("begins", "ends"):
            with open(events, "a") as log:
                print(name, event, phase, file=log)
            time.sleep(0.1)
        if name == f"fails_{phase}":
            os._exit(1)
        yield result
