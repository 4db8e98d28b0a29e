import pytest

from vitscale.files import staged


@pytest.mark.parametrize("inner", [".", "file"], ids=["a file", "a folder"])
def test_what_another_node_cached_first_is_not_replaced(inner, tmp_path):
    for text in "first", "second":
        with staged(tmp_path / "entry", replace=False) as draft:
            (draft / inner).parent.mkdir(exist_ok=True)
            (draft / inner).write_text(text)
    assert (tmp_path / "entry" / inner).read_text() == "first"
    assert [path.name for path in tmp_path.iterdir()] == ["entry"]
