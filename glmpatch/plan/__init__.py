"""The plan: for each op and token count, a tuned config of our kernel, or stock.

Adapters call `lookup`. Nothing here imports torch or vLLM.
"""

from glmpatch.plan.entry import Config, Entry, Row
from glmpatch.plan.ops import OPS, Op
from glmpatch.plan.shape import Shape
from glmpatch.plan.store import NoEntry, lookup

__all__ = ["OPS", "Config", "Entry", "NoEntry", "Op", "Row", "Shape", "lookup"]
