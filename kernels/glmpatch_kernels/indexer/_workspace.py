"""What scoring leaves for selection: for each token, a row of uint32 words.

| Part    | Words              | Content                                                    |
|---------|--------------------|------------------------------------------------------------|
| ticket  | MOST_SLICES        | the first counts the slices that are done                  |
| counts  | MOST_SLICES        | the length of each slice's shortlist                       |
| minima  | PAGE x strands     | the best rank at each place in the pages of a strand       |
| ranks   | PAGE x pages       | every key's                                                |
| lists   | 2 x tile x slices  | each slice's shortlist: (position, rank) in position order |

A *rank* is a score as a uint32 that is smaller for a better score. NaN ranks first.
A *strand* is every n-th page, so that a run of good keys falls into many different minima.
A *tile* is twice as many values as are selected: what one block works on at a time.
"""

import triton
import triton.language as tl

from glmpatch_kernels.indexer import layout

PAGE = tl.constexpr(layout.PAGE)
DIRECT_TILES = tl.constexpr(2)
"""A row of at most this many tiles has no minima and no shortlists."""
SLICE_BITS = tl.constexpr(5)
MOST_SLICES = tl.constexpr(2**SLICE_BITS.value)
NO_KEY = tl.constexpr(2**32 - 1)
"""The rank of a place that holds no key. Even minus infinity ranks before it."""


def row_words(pages: int, strands: int, slices: int, tile: int) -> int:
    return 2 * MOST_SLICES.value + layout.PAGE * (strands + pages) + 2 * tile * slices


@triton.jit
def parts(workspace, token, pages, strands, row_stride):
    """Pointers to a token's ticket, counts, minima, ranks and lists."""
    ticket = workspace.to(tl.pointer_type(tl.uint32)) + token.to(tl.int64) * row_stride
    minima = ticket + 2 * MOST_SLICES
    ranks = minima + strands * PAGE
    lists = (ranks + pages * PAGE).to(tl.pointer_type(tl.uint64))
    return ticket, ticket + MOST_SLICES, minima, ranks, lists
