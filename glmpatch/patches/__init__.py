"""The patches, in the order in which they wrap. Importing this imports nothing heavy."""

from glmpatch.patches.kernel_records import KERNEL_PATCHES
from glmpatch.patches.scheduler_records import SCHEDULER_PATCHES
from glmpatch.patching.record import Patch

PATCHES: tuple[Patch, ...] = (*KERNEL_PATCHES, *SCHEDULER_PATCHES)
