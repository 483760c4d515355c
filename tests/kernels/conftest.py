import os

import pytest


@pytest.fixture
def interpreter():
    """Skips unless Triton interprets kernels in this process, as it does on a machine without a GPU."""
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton compiles in this process, so its interpreter is off")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["interpreter", "gpu"])
def kernel_device(request):
    """A device on which the Triton kernel runs."""
    if request.param == "cpu":
        request.getfixturevalue("interpreter")
    return request.param
