"""The public checkpoints that the manual lists, each with a synthetic config of its shape."""

from typing import NamedTuple

from glmpatch.checkpoint import configs


class Preset(NamedTuple):
    """NVIDIA's layout stands in for one that is not on record."""

    hub_id: str
    model: str
    layout: str = "nvidia"

    def stand_in(self):
        return configs.model_config("full", layout=self.layout, model=self.model)


PRESETS = (
    Preset("nvidia/GLM-5.2-NVFP4", "5.2", "nvidia"),
    Preset("lukealonso/GLM-5.2-NVFP4", "5.2", "lukealonso"),
    Preset("Mapika/GLM-5.2-NVFP4", "5.2", "mapika"),
    Preset("Lorbus/GLM-5.2-NVFP4", "5.2", "lorbus"),
    Preset("nvidia/GLM-5.3-NVFP4", "5.3", "nvidia"),
    Preset("RadixArk/GLM-5.3-NVFP4", "5.3"),
    Preset("nvidia/GLM-5.1-NVFP4", "5.1", "nvidia"),
    Preset("lukealonso/GLM-5.1-NVFP4", "5.1"),
    Preset("nvidia/GLM-5-NVFP4", "5", "nvidia-5"),
)
