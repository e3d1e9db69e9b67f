import pytest
import torch

from glmpatch.ops.testbed.timing import hold
from glmpatch_kernels.exchange.layout import EMPTY

pytestmark = pytest.mark.gpu


def test_an_inbox_starts_empty_while_the_default_stream_is_busy():
    from glmpatch.ops.collectives.peers import _empty_inbox

    inboxes, own = [], torch.cuda.Stream()
    for _ in range(3):  # The first loads kernels, which waits for every stream.
        hold(200_000)
        with torch.cuda.stream(own):  # as in vLLM
            inboxes.append(_empty_inbox((2**23,), torch.device("cuda", 0)))
    torch.cuda.synchronize()
    assert all((inbox == EMPTY).all() for inbox in inboxes)
