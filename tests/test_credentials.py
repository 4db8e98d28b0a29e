import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.shards import training_set
from vitscale import UserError
from vitscale.config import load_config, to_yaml
from vitscale.credentials import redact_address


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:SECRET@host/0.tar", "https://***@host/0.tar"),
        ("https://SECRET@host:8/0.tar", "https://***@host:8/0.tar"),
        ("https://me:SE@CRET@host/0.tar", "https://***@host/0.tar"),
        ("https:/me:SECRET@host/0.tar", "https:/***@host/0.tar"),
        ("me:SECRET@host:8/0.tar", "***@host:8/0.tar"),
        ("s3://KEY:SEC/RET@bucket/{0..9}.tar", "s3://***@bucket/{0..9}.tar"),
        ("http://h/0.tar?sig=SECRET&download=1&SECRET", "http://h/0.tar?sig=***&download=1&***"),
        ("No http://h/0.tar?t=SECRET. Fix it.", "No http://h/0.tar?t=***. Fix it."),
        ("http://h/0.tar?t=SECRET::http://h/1.tar", "http://h/0.tar?t=***::http://h/1.tar"),
        ("pipe:curl 'https://h/0.tar?t=SECRET'", "pipe:curl 'https://h/0.tar?t=***'"),
        ("s3://KEY:12/SECRET@bucket/0.tar", "s3://***@bucket/0.tar"),
        ("pipe:curl -u me:SECRET h/0.tar", "pipe:curl -u *** h/0.tar"),
        ("pipe:wget --http-password=SECRET 0.tar", "pipe:wget --http-password=*** 0.tar"),
        ("pipe:AWS_SECRET_ACCESS_KEY=SECRET aws s3", "pipe:AWS_SECRET_ACCESS_KEY=*** aws s3"),
        ("pipe:curl -H 'Authorization: Bearer SECRET' 0.tar", "pipe:curl -H *** 0.tar"),
        ("pipe:curl -H X-Api-Key:SECRET -b 'id=SECRET' 0.tar", "pipe:curl -H *** -b *** 0.tar"),
        ("pipe:sshpass -p 123 ssh me@host cat 0.tar", "pipe:sshpass -p *** *** *** cat 0.tar"),
    ],
)
def test_credentials_are_masked(text, expected):
    assert redact_address(text) == redact_address(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "/data/me@work/a?b=c.tar",
        "pipe:aws s3 cp s3://bucket/0.tar - | gzip -d",
        "s3://bucket/train-00?.tar",
        "http://host:8000/me@work/0.tar",
        "hf://datasets/org/name@v2/0.tar",
        'pipe:curl -H "Authorization: Bearer $TOKEN" -u "$LOGIN" https://host/0.tar',
    ],
)
def test_text_without_credentials_is_left_alone(text):
    assert redact_address(text) == text


@given(
    st.from_regex(r"[A-Za-z0-9_+/]{4,12}", fullmatch=True),
    st.sampled_from(["-x {}", "-p{}", "--any={}", "'Name: {}'", '"a={}"', "{}", "<<< {}"]),
)
def test_no_argument_of_a_pipe_is_saved_that_could_be_a_secret(text, form):
    assert f"Q7{text}" not in redact_address(f"pipe:fetch {form.format(f'Q7{text}')} data/0.tar")


def test_a_saved_recipe_says_that_its_credentials_are_gone(tmp_path):
    url = "http://me:SECRET@127.0.0.1:1/0.tar"
    (tmp_path / "saved.yaml").write_text(to_yaml(load_config([], {"data.train": url})))
    with pytest.raises(UserError, match=r"credentials of http://\*\*\*@127.* were left out"):
        training_set(load_config([str(tmp_path / "saved.yaml")]))


def test_a_broken_recipe_is_not_quoted(tmp_path):
    (tmp_path / "r.yaml").write_text("data:\n  train: https://someone:SECRET@h/0.tar: x\n")
    with pytest.raises(UserError, match="line 2") as error:
        load_config([str(tmp_path / "r.yaml")])
    assert "SECRET" not in str(error.value)
