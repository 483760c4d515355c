import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def test_data():
    """The folder of real radar samples, which is not part of the repository."""
    if "LLMDIFF_TEST_DATA" not in os.environ:
        pytest.skip("LLMDIFF_TEST_DATA does not name a folder of real radar samples")
    return Path(os.environ["LLMDIFF_TEST_DATA"]).resolve()
