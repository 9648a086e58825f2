import pytest

from shardbag.base.errors import Error
from shardbag.transport.security import read_token


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_byte_order_mark_and_a_line_end_are_not_part_of_the_token(tmp_path, encoding):
    (tmp_path / "token").write_text("sesame\r\n", encoding)
    assert read_token(tmp_path / "token") == "sesame"


def test_another_encoding_is_refused_by_the_name_of_the_file(tmp_path):
    (tmp_path / "secret").write_text("sesame", "utf-16")
    with pytest.raises(Error, match="secret is not UTF-8 text"):
        read_token(tmp_path / "secret")
