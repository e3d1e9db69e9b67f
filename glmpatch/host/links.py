"""How this machine's GPUs are joined. NVML answers without starting CUDA."""

import functools
import itertools
from typing import NamedTuple


class Links(NamedTuple):
    driver: str
    gpus: int
    nvlink_pairs: int

    @property
    def topology(self) -> str:
        return f"{self.gpus} GPUs with {self.nvlink_pairs} pairs on NVLink"

    @property
    def all_joined(self) -> bool:
        return self.gpus > 1 and 2 * self.nvlink_pairs == self.gpus * (self.gpus - 1)


@functools.cache
def links() -> Links:
    """Of no GPUs at all, where NVML does not answer."""
    import pynvml as nvml

    try:
        nvml.nvmlInit()
        try:
            gpus = [nvml.nvmlDeviceGetHandleByIndex(i) for i in range(nvml.nvmlDeviceGetCount())]
            states = [
                nvml.nvmlDeviceGetP2PStatus(*pair, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
                for pair in itertools.combinations(gpus, 2)
            ]
            joined = states.count(nvml.NVML_P2P_STATUS_OK)
            return Links(nvml.nvmlSystemGetDriverVersion(), len(gpus), joined)
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError:
        return Links("unknown", 0, 0)
