from vitscale.store.atomic import staged


def test_what_another_node_cached_first_is_not_replaced(tmp_path):
    for text in "first", "second":
        with staged(tmp_path / "entry", replace=False) as draft:
            draft.write_text(text)
    assert (tmp_path / "entry").read_text() == "first"
    assert [path.name for path in tmp_path.iterdir()] == ["entry"]
