"""What scoring leaves for selection: for each token, a row of uint32 words.

| Part      | Words             | Content                                                      |
|-----------|-------------------|--------------------------------------------------------------|
| ticket    | MOST_SLICES       | the first counts the slices that are done                    |
| counts    | MOST_SLICES       | the length of each slice's shortlist                         |
| minima    | PAGE x strands    | the best sort key at each place in the pages of a strand     |
| sort_keys | PAGE x pages      | one for each position                                        |
| lists     | 2 x tile x slices | each slice's shortlist: (position, sort key), by position    |

A *sort key* is a score as a uint32 that is smaller for a better score. NaN sorts first.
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
"""The sort key of an empty place. Even minus infinity sorts before it."""


def row_words(pages: int, strands: int, slices: int, tile: int) -> int:
    return 2 * MOST_SLICES.value + layout.PAGE * (strands + pages) + 2 * tile * slices


@triton.jit
def workspace_parts(workspace, token, pages, strands, row_stride):
    """Pointers to a token's ticket, counts, minima, sort keys and lists."""
    ticket = workspace.to(tl.pointer_type(tl.uint32)) + token.to(tl.int64) * row_stride
    minima = ticket + 2 * MOST_SLICES
    sort_keys = minima + strands * PAGE
    lists = (sort_keys + pages * PAGE).to(tl.pointer_type(tl.uint64))
    return ticket, ticket + MOST_SLICES, minima, sort_keys, lists
