"""Each op's contract: its schema, its argument checks and its fake implementation. Private, and imports only torch.

T tokens on this rank, H hidden, I intermediate, L experts per rank, K top-k, N rows.

Schemas are saved in exported programs, so they only ever grow: a new argument goes last, and has a default.

`anchor` is a tensor that always requires grad. With it every rank runs the op's backward, which is a collective, even
if none of its own inputs needs a gradient. Only autograd looks at it.
"""
