"""The patches, in the order in which they wrap. Importing this imports nothing heavy."""

from glmpatch.ops import OPS
from glmpatch.patches.records import (
    DRAFT_GRAPH,
    DRAFT_NVFP4,
    DRAFT_ROWS,
    GATE_UP_SCALES,
    PADDING,
)
from glmpatch.patches.scheduler import SCHEDULER_PATCHES
from glmpatch.patches.start_check import START_CHECK
from glmpatch.patches.step_graph import STEP_GRAPH
from glmpatch.patches.token_cache import TOKEN_CACHE
from glmpatch.patching.record import Patch

KERNEL_PATCHES = (
    GATE_UP_SCALES,
    *(op.patch for op in OPS.values()),
    DRAFT_NVFP4,
    DRAFT_ROWS,
    DRAFT_GRAPH,
    PADDING,
    STEP_GRAPH,
    START_CHECK,
)
PATCHES: tuple[Patch, ...] = (*KERNEL_PATCHES, *SCHEDULER_PATCHES, TOKEN_CACHE)
