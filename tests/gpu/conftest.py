"""These tests need a card. GPU modules are imported inside fixtures, so that the tests are collected anywhere."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from engines.runtime.backends import open_backend, select_backend


@pytest.fixture(scope="session", autouse=True)
def _needs_a_card():
    selection = select_backend("auto")
    if selection.name != "tensorrt":
        pytest.skip(f"needs a GPU. {selection.reason}")


@pytest.fixture
def gpu():
    """A current context, a stream, and a stack that frees what a test allocates."""
    from engines.runtime import device

    card = device.Device(0)
    with card.current(), ExitStack() as resources:
        yield SimpleNamespace(
            device=device, architecture=card.architecture, resources=resources, stream=device.new_stream()
        )


@pytest.fixture(scope="session")
def backend():
    opened = open_backend("tensorrt")
    yield opened
    opened.close()
