"""What `all_reduce` leaves on the norms, and on the modules whose sums they receive."""

from typing import TYPE_CHECKING, Any

from glmpatch.ops.adoption import Slot

if TYPE_CHECKING:  # The adapters of default ops import this module.
    from glmpatch.ops.collectives.installing import Exchange
    from glmpatch_kernels.exchange.config import AllReduceConfig
    from glmpatch_kernels.exchange.layout import Outbox

STATE: "Slot[Exchange[AllReduceConfig]]" = Slot("all_reduce")


def outbox_for(module: Any, tokens: int) -> "Outbox | None":
    """Where this module's kernel should push its sums, if anywhere."""
    exchange = STATE.get(module)
    if exchange and (config := exchange.choices[tokens]) and config.push:
        return exchange.mailboxes[0].outbox
    return None
