"""An exhaustive search of a model's states."""


class Violation(Exception):
    pass


def search(model):
    """Visits every reachable state, and returns how many. Every step makes progress, so only a dead end can hang."""
    seen, unvisited = {model.start()}, [model.start()]
    while unvisited:
        state = unvisited.pop()
        following = set(model.steps(state))
        if not following and not model.finished(state):
            raise Violation(f"deadlock in {state}")
        unvisited += following - seen
        seen |= following
    return len(seen)
