"""Chooses how Triton runs. This must happen before anything imports it, and so before tests/conftest.py."""

import os

import pytest
import torch

from llmdiff_kernels import resolve_backend

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_itemcollected(item):
    """Where the `gpu` fixture is a real GPU, `-m gpu` selects the tests that use it."""
    if torch.cuda.is_available() and "gpu" in item.fixturenames:
        item.add_marker(pytest.mark.gpu)


@pytest.fixture(scope="session", autouse=True)
def checked_kernels():
    """A GPU's self-check comes first. Within a test it would meet that test's patches, and fail for good."""
    if torch.cuda.is_available():
        resolve_backend("auto", torch.device("cuda"))
