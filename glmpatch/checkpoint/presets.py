"""The public NVFP4 checkpoints of GLM. A pinned one cannot be changed under us by an upload."""

import re

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_PINNED = {
    "nvidia/glm-5.2-nvfp4": "aec724e8c7b8ee9db3b48c01c320f63f9cdaf8aa",
    "lukealonso/glm-5.2-nvfp4": "8a1f4a13204acf2b7ac840375efaed64c231c522",
    "mapika/glm-5.2-nvfp4": "5f9c62a4b08c36a174055facbd1e0c39b832059f",
}


def is_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None


def pinned_revision(hub_id: str) -> str | None:
    """The commit to serve for a known hub id, else None. Like the hub, this ignores case."""
    return _PINNED.get(hub_id.lower())
