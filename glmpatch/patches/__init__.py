"""The patches, in the order in which they wrap. Importing this imports nothing heavy."""

from glmpatch.patching.record import Patch

PATCHES: tuple[Patch, ...] = ()
