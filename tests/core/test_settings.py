import pytest
from mmengine.registry import MODELS as ROOT

from openstl_llmdiff.cli import main
from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.settings import build, section
from openstl_llmdiff.registry import MODELS


class Buggy:
    def __init__(self, width=1):
        len(width)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(ROOT.module_dict, "Buggy", Buggy)


@pytest.mark.parametrize("builder", [lambda settings: build(MODELS, settings, "network"), ROOT.build])
def test_a_bug_in_a_users_constructor_keeps_its_traceback(builder):
    with pytest.raises(TypeError, match="has no len") as caught, section("model"):
        builder({"type": "Buggy"})
    assert caught.traceback[-1].name == "__init__"


def test_an_argument_that_a_users_type_lacks_is_the_configs_fault():
    with pytest.raises(ConfigError, match=r"The config's network cannot be used: .*'depth'"):
        build(MODELS, {"type": "Buggy", "depth": 2}, "network")


def test_traceback_shows_where_a_refusal_arose():
    with pytest.raises(ConfigError, match="does not exist"):
        main(["check-data", "absent.py", "--traceback"])
