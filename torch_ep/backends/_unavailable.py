"""How a fast path says that a slower one must serve."""


class Unavailable(Exception):
    """Why the kernels, a domain of some size, or GIN cannot serve a group."""

    on_every_rank = False  # set once the ranks have told each other
