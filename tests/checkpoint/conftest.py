import shutil

import pytest

from glmpatch.checkpoint.configs import LAYOUTS
from glmpatch.checkpoint.synth import write_checkpoint


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """A `tiny` checkpoint for each layout, and "unequal". Tests leave them unchanged."""
    root = tmp_path_factory.mktemp("stand-ins")
    for layout in LAYOUTS:
        model = "5" if layout == "nvidia-5" else "5.2"
        write_checkpoint(root / layout, "tiny", layout=layout, model=model)
    write_checkpoint(root / "unequal", "tiny", unequal_scales=True)
    return {folder.name: folder for folder in root.iterdir()}


@pytest.fixture
def folder(stand_ins, tmp_path):
    """A checkpoint to damage."""
    return shutil.copytree(stand_ins["nvidia"], tmp_path / "a model")
