"""Takes the receipts of this process and of its children, as a launcher does."""

import contextlib
import os
from unittest import mock

from glmpatch import envs
from glmpatch.serving.registry import registered


@contextlib.contextmanager
def launcher_node():
    with (
        registered(port=None, cluster=None, writers=[], patches=[]) as own,
        mock.patch.dict(os.environ, {envs.RECEIPTS: own.node.name}),
    ):
        yield own.node
