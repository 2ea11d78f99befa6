import pytest

pytest.register_assert_rewrite("tests.contract._kit")

from tests.contract._setups import Runner  # noqa: E402


@pytest.fixture
def on(request, ranks):
    """The setup that `over(...)` chose. `on(fn, *args)` gives each rank's `fn(rank, setup, *args)`."""
    return Runner(request.param, ranks)
