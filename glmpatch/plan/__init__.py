"""The plan: for each op and token count, a tuned config of our kernel, or stock.

Nothing here imports torch or vLLM.
"""

from glmpatch.plan.entry import Config, Entry, Row
from glmpatch.plan.shape import Shape
from glmpatch.plan.store import NoEntry

__all__ = ["Config", "Entry", "NoEntry", "Row", "Shape"]
