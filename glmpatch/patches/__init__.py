"""The patches, in the order in which they wrap. Importing this imports nothing heavy."""

from glmpatch.patches.kernel_records import KERNEL_PATCHES
from glmpatch.patching.record import Patch
from glmpatch.scheduling.records import SCHEDULER_PATCHES

PATCHES: tuple[Patch, ...] = (*KERNEL_PATCHES, *SCHEDULER_PATCHES)
