"""The public NVFP4 checkpoints of GLM. A pinned one cannot be changed under us by an upload."""

import re
from typing import NamedTuple

from glmpatch.checkpoint import configs

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class Preset(NamedTuple):
    """`model` and `layout` are those of `configs`. None stands for what is not on record."""

    hub_id: str
    model: str
    layout: str | None
    revision: str | None = None

    def stand_in(self, size: str = "full") -> configs.Config:
        """A synthetic config of this shape. NVIDIA's layout stands in for an unknown one."""
        return configs.model_config(size, layout=self.layout or "nvidia", model=self.model)


PRESETS = (
    Preset("nvidia/GLM-5.2-NVFP4", "5.2", "nvidia", "aec724e8c7b8ee9db3b48c01c320f63f9cdaf8aa"),
    Preset(
        "lukealonso/GLM-5.2-NVFP4", "5.2", "lukealonso", "8a1f4a13204acf2b7ac840375efaed64c231c522"
    ),
    Preset("Mapika/GLM-5.2-NVFP4", "5.2", "mapika", "5f9c62a4b08c36a174055facbd1e0c39b832059f"),
    Preset("Lorbus/GLM-5.2-NVFP4", "5.2", "lorbus"),
    Preset("nvidia/GLM-5.3-NVFP4", "5.3", "nvidia"),
    Preset("RadixArk/GLM-5.3-NVFP4", "5.3", None),
    Preset("nvidia/GLM-5.1-NVFP4", "5.1", "nvidia"),
    Preset("lukealonso/GLM-5.1-NVFP4", "5.1", None),
    Preset("nvidia/GLM-5-NVFP4", "5", "nvidia-5"),
)


def is_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None


def pinned_revision(hub_id: str) -> str | None:
    """The commit to serve for a known hub id, else None. Like the hub, this ignores case."""
    return next((each.revision for each in PRESETS if each.hub_id.lower() == hub_id.lower()), None)
