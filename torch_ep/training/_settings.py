"""Checks of settings that are stored now and reach an op much later."""


def check_integer(name: str, value: object, *, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def check_layer_settings(saved_rows: int | None, headroom: int) -> None:
    if saved_rows is not None:
        check_integer("saved_rows", saved_rows, least=0)
    check_integer("headroom", headroom, least=0)
