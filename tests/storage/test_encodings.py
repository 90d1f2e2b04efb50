"""Files in the encodings that Windows saves."""

import pytest

from feedline.datapipes.iter import IterableWrapper


def test_the_json_pipe_says_where_the_encoding_goes(tmp_path):
    (path := tmp_path / "a.json").write_text('["Zoë"]', "cp1252")
    names = IterableWrapper([str(path)])
    with pytest.raises(ValueError, match='encoding= to open_files, with mode="r"'):
        list(names.open_files(mode="b").parse_json_files())
    assert list(names.open_files(mode="r", encoding="cp1252").parse_json_files()) == [(str(path), ["Zoë"])]
