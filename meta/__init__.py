"""Each op's contract: its schema, its argument checks and its fake implementation. Private, and imports only torch.

T tokens on this rank, H hidden, I intermediate, L experts per rank, K top-k, N rows.

Schemas are saved in exported programs, so they only ever grow: a new argument goes last, and has a default.

`anchor` is a tensor that always requires grad. With it every rank runs the op's backward, which is a collective, even
if none of its own inputs needs a gradient. Only autograd looks at it.

`serial` tells apart the groups that have had one name, and the workspaces that one group has had. A compiled graph
passes it to a forward op, so that a CUDA graph is recorded anew for each, and then collects the call's counts with
`_take_counts`. A backward op is given its forward's. 0 is whichever group has the name.
"""
