"""What `_outbox` does for a Gluon kernel, for one in CuTe DSL."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Int64, cute

from glmpatch_kernels._outbox import EMPTY
from glmpatch_kernels.nvfp4_moe import _cute_ptx as ptx
from glmpatch_kernels.nvfp4_moe._cute_tiles import fake, shared


@dataclass(frozen=True)
class Pusher:
    """What is compiled in of a `Route`. Its methods take that route's three tensors."""

    ranks: int
    own_bytes: int
    odd_bytes: int
    is_modelled: bool

    def note_bytes(self, tokens, threads):
        """Of shared memory, for the address of each token's row at each peer."""
        if tokens * self.ranks > threads:
            raise ValueError(f"{threads} threads cannot push {tokens} rows to {self.ranks} ranks")
        return 8 * tokens * self.ranks

    def note_row(self, route, notes, thread, tokens, row_bytes):
        """Each thread finds one address. The block must meet before it pushes."""
        token, peer = thread // self.ranks, thread % self.ranks
        odd = route[1][cutlass.min(token, tokens - 1), 0] & 1
        address = route[0][peer] + (self.own_bytes + odd * self.odd_bytes + token * row_bytes)
        _note_if(token < tokens, notes + 8 * thread, address)

    def push(self, notes, token, column, word):
        word = Int32(cutlass.select_(word == EMPTY, Int32(0), word))
        rows = shared(notes + 8 * self.ranks * token, Int64, self.ranks).load()
        for peer in range(self.ranks):
            ptx.send_word(rows[peer] + 2 * column, word)

    def stamp(self, route):
        if self.is_modelled:
            ptx.stamp(route[2].iterator)


@cute.jit
def _note_if(wanted, note, address):
    if wanted:
        shared(note, Int64, 1)[0] = address


def fake_route(pusher):
    """Stands for a route's tensors while compiling."""
    if pusher is None:
        return None, None, None
    generations = fake(Int32, cute.sym_int(), pusher.ranks)
    return fake(Int64, pusher.ranks), generations, fake(Int64, 1) if pusher.is_modelled else None
