from tests.contract.conftest import on  # noqa: F401
