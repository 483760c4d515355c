import json

import pytest

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.files import refuse_foreign


def is_ours(path):
    return json.loads(path.read_text())["ours"]


@pytest.mark.parametrize("text", ['{"ours": false}', "{}", "my notes"])
def test_a_file_without_our_mark_is_refused(tmp_path, text):
    (tmp_path / "out").write_text(text)
    with pytest.raises(ConfigError, match="is not replaced"):
        refuse_foreign(tmp_path / "out", is_ours)


def test_only_our_own_an_empty_or_an_absent_file_may_be_replaced(tmp_path):
    (tmp_path / "ours").write_text('{"ours": true}')
    (tmp_path / "empty").touch()
    for name in "ours", "empty", "absent":
        assert refuse_foreign(tmp_path / name, is_ours) is None
    with pytest.raises(ConfigError):
        refuse_foreign(tmp_path, is_ours)
