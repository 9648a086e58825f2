import pytest

from shardbag.base.sizes import parse_bytes


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("80GiB", 80 * 2**30),
        ("80Gi", 80 * 2**30),
        ("80GB", 80 * 10**9),
        ("80G", 80 * 10**9),
        (" 1.5 kib ", 1536),
        ("16B", 16),
        ("16", 16),
    ],
)
def test_binary_decimal_and_kubernetes_spellings_are_read(text, count):
    assert parse_bytes(text) == count


@pytest.mark.parametrize("text", ["", "lots", "-1", "1,5GB", "1.5.2GB", "8Gbit"])
def test_what_could_be_misread_is_refused(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_bytes(text)
