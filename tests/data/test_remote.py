import gzip
import json
import os
import random
import resource
import shutil
import sys
import threading
import time

import pytest
import torch

from tests.support import servers
from tests.support.processes import command
from tests.support.ranks import run_ranks
from tests.support.runs import EVERYTHING_RANDOM, tiny_config
from tests.support.servers import Server, web
from tests.support.shards import (
    contents,
    open_samples,
    read_with_tarfile,
    training_set,
    write_labelled,
)
from vitscale import UserError
from vitscale.data.io import remote, retries
from vitscale.data.io.remote import filesystem
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.data.pipeline.loader import Loader
from vitscale.errors import Fault


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)


@pytest.fixture
def site(train_shards, tmp_path):
    return shutil.copytree(train_shards, tmp_path / "site" / "my set").parent


def batches(source, steps=16, **settings):
    config = tiny_config(
        source, flags=EVERYTHING_RANDOM | {f"data.{k}": v for k, v in settings.items()}
    )
    train = TrainBatches(training_set(config), config, BatchShard(0, 1, 12, 1))
    with Loader(train, range(steps), config.data, torch.device("cpu")) as loader:
        return [(batch.pixels, batch.labels) for batch in loader.host_batches()]


@pytest.mark.parametrize("source", ["", "/", "/*.tar", "/part-{00..02}.tar"])
def test_a_web_folder_glob_or_brace_pattern(source, site, train_shards):
    with Server(web(site), failures=0.2) as server:
        assert contents(open_samples(f"{server.url}/my set{source}")) == read_with_tarfile(
            train_shards
        )


def test_without_a_listing_the_side_files_name_the_shards(site):
    with Server(web(site, listings=False)) as server:
        with pytest.raises(UserError, match=r"No images or \.tar shards are found"):
            open_samples(f"{server.url}/my%20set")
        (site / "my set" / "sizes.json").write_text('{"part-02.tar": 50, "part-01.tar": 13}')
        assert len(open_samples(f"{server.url}/my%20set")) == 63


def test_a_remote_wids_list_and_label_table(site):
    listed = {"wids_version": 1, "shardlist": [{"url": "../my set/part-01.tar"}]}
    (site / "lists").mkdir()
    (site / "lists" / "index.json").write_text(json.dumps(listed))
    (site / "labels.csv").write_text("".join(f"{n:04d}.jpg,{n}\n" for n in range(13)))
    with Server(web(site)) as server:
        samples = open_samples(f"{server.url}/lists/index.json", labels=f"{server.url}/labels.csv")
        assert [label for _, label in contents(samples)] == list(range(13))
        listed["shardlist"] = [{"url": str(site / "my set" / "part-01.tar")}]
        (site / "lists" / "index.json").write_text(json.dumps(listed))
        with pytest.raises(UserError, match="may not name the local file"):
            open_samples(f"{server.url}/lists/index.json")


@pytest.mark.parametrize(("run_length", "workers"), [(1, 0), (1, 2), (3, 1)])
def test_remote_and_local_shards_give_the_same_batches(run_length, workers, site):
    expected = batches(site / "my set", run_length=run_length)
    with Server(web(site), failures=0.1) as server:
        actual = batches(f"{server.url}/my set", run_length=run_length, workers=workers)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert set(server.failed) == {"503", "drop", "cut"}


def test_another_thread_that_draws_random_numbers_changes_no_batch(train_shards):
    expected, done = batches(train_shards), threading.Event()

    def draw():
        while not done.wait(1e-5):
            random.random()

    threading.Thread(target=draw).start()
    try:
        torch.testing.assert_close(batches(train_shards), expected, rtol=0, atol=0)
    finally:
        done.set()


def test_a_run_is_one_request_and_requests_go_out_ahead(site):
    with Server(web(site), latency=0.03) as server:
        open_samples(f"{server.url}/my set")
        server.reset()
        batches(f"{server.url}/my set", steps=8, run_length=6)
    assert server.shard_requests <= 16 + 3  # a run may cross each shard's end
    assert server.most_at_once > 4  # a batch has two runs


def test_a_changed_remote_shard_is_indexed_again(tmp_path):
    with Server(web(tmp_path)) as server:
        for labels in [1, 2], [3, 4]:
            write_labelled(tmp_path / "0.tar", labels)
            assert [label for _, label in contents(open_samples(f"{server.url}/0.tar"))] == labels


@pytest.mark.parametrize(("name", "ranges"), [("0.tar", False), ("0.tgz", True), ("0.tgz", False)])
def test_what_cannot_seek_is_staged_once(name, ranges, tmp_path):
    whole = write_labelled(tmp_path / "plain", [5, 6]).read_bytes()
    (tmp_path / name).write_bytes(whole if name == "0.tar" else gzip.compress(whole))
    with Server(web(tmp_path, ranges), failures=0.3) as server:
        open_samples(f"{server.url}/{name}")
        server.failures = 0
        server.reset()
        assert [label for _, label in contents(open_samples(f"{server.url}/{name}"))] == [5, 6]
        assert server.sent < 100  # the side files' 404s


def test_a_pipe_is_run_once_and_again_when_its_file_changes(tmp_path):
    source = f"pipe:echo >> {tmp_path}/runs; gzip < {tmp_path}/{{0..1}}.tar"
    for number in 0, 1:
        write_labelled(tmp_path / f"{number}.tar", [number])
    for _ in range(2):
        assert [label for _, label in contents(open_samples(source))] == [0, 1]
    write_labelled(tmp_path / "1.tar", [7])
    assert [label for _, label in contents(open_samples(source))] == [0, 7]
    assert (tmp_path / "runs").read_text() == "\n" * 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat SHARD; echo no quota >&2; exit 3", "ended with status 3. no quota"),
        ("head -c 2048 SHARD", "is not a whole tar"),
        ("echo '<html>'", "is no tar"),
        ("sleep 300", "gave nothing for 1 s"),
    ],
)
def test_a_failing_pipe_is_named_and_nothing_of_it_is_kept(text, message, tmp_path, monkeypatch):
    monkeypatch.setenv("VITSCALE_CACHE", str(tmp_path / "cache"))
    shard = write_labelled(tmp_path / "0.tar", [1, 2])
    with pytest.raises(UserError, match=message):
        open_samples("pipe:" + text.replace("SHARD", str(shard)), timeout="1s")
    assert {path.suffix for path in (tmp_path / "cache" / "staged").iterdir()} <= {".lock"}


def test_a_pipe_is_read_in_a_process_with_many_open_files(tmp_path):
    shard = write_labelled(tmp_path / "0.tar", [1, 2])

    def read():
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        for _ in range(1024):
            os.dup(2)
        return len(open_samples(f"pipe:cat {shard}"))

    assert run_ranks(1, read) == [2]


def test_retries_are_bounded_and_a_refusal_is_not_retried(tmp_path):
    asked = []

    def answering(status):
        def answer(method, url, _):
            asked.append((method, url))
            return (status if url.endswith(".tar") else 404), {}, b""

        return answer

    for status, attempts, message in (503, 3, "in 3 attempts: HTTP 503"), (404, 1, "HTTP 404"):
        asked.clear()
        with Server(answering(status)) as server, pytest.raises(Fault, match=message):
            open_samples(f"{server.url}/0.tar", retries=2)
        assert asked.count(("GET", "/0.tar")) == attempts


def test_a_server_that_stops_answering_is_a_fault_and_no_undecodable_image(site):
    def answer(method, url, headers):
        if stalled:
            time.sleep(5)
        return web(site)(method, url, headers)

    stalled = False
    with Server(answer) as server:
        config = tiny_config(
            f"{server.url}/my set", flags={"data.timeout": "1s", "data.retries": 0}
        )
        train = TrainBatches(training_set(config), config, BatchShard(0, 1, 12, 1))
        stalled = True
        with pytest.raises(Fault, match=r"no answer within data\.timeout"):
            train[0]


@pytest.mark.parametrize(
    ("make", "variable", "url"),
    [
        (servers.google_storage, "STORAGE_EMULATOR_HOST", f"gs://{servers.BUCKET}/my set"),
        (servers.hub, "HF_ENDPOINT", "hf://datasets/org/name/my set/*.tar"),
    ],
    ids=["gs", "hf"],
)
@pytest.mark.slow
def test_google_storage_and_the_hub_through_their_own_clients(make, variable, url, site):
    def report(source, env=None):
        output = command("vitscale", "check", source, "--json", "--decode", env=env).stdout
        return json.loads(output.splitlines()[-1])

    with Server(make(site)) as server:
        assert report(url, {variable: server.url}) == report(site / "my set")
    # A set this small is read whole to index it, to fingerprint it, to vet it and to decode it.
    assert server.sent < 4.1 * sum(path.stat().st_size for path in site.glob("*/*"))


@pytest.mark.parametrize(("scheme", "module"), [("https", "aiohttp"), ("gs", "gcsfs.core")])
def test_a_missing_extra_says_what_to_install(scheme, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=f"pip install {module.partition('.')[0]}"):
        filesystem(scheme, "", 1.234)


def test_a_shard_on_the_hub_costs_a_few_requests_and_its_samples_none(site, train_shards):
    script = (
        "import sys; from tests.support.shards import open_samples; d = open_samples(sys.argv[1]);"
        "print(sum(len(d.read(n)) for n in range(len(d))))"
    )
    with Server(servers.hub(site)) as server:
        for most in 6, 0:
            server.reset()
            url = "hf://datasets/org/name/my set/*.tar"
            result = command(sys.executable, "-c", script, url, env={"HF_ENDPOINT": server.url})
            expected = sum(len(image) for image, _ in read_with_tarfile(train_shards))
            assert result.stdout.split()[-1] == str(expected), result.stdout
            assert server.shard_requests <= most


@pytest.mark.parametrize(
    ("status", "code", "attempts"),
    [(400, "RequestTimeout", 4), (503, "SlowDown", 4), (400, "InvalidArgument", 1)],
)
def test_a_passing_fault_of_s3_is_retried_as_often_as_was_asked(
    status, code, attempts, monkeypatch
):
    body = f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode()
    with Server(lambda *_: (status, {}, body)) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        remote._filesystem.cache_clear()
        with pytest.raises(UserError, match=f"HTTP {status}"):
            remote.remote_path("s3://bucket/0.tar", remote.RetryPolicy(10, 3)).read(0, 5)
        assert server.shard_requests == attempts
    remote._filesystem.cache_clear()


def test_an_instances_credentials_are_asked_for_again(monkeypatch):
    asked, keys = [], {"AccessKeyId": "a", "SecretAccessKey": "b", "Token": "c"}

    def answer(_, url, headers):
        if url.endswith("security-credentials/"):
            asked.append(url)
            return (200, {}, b"role") if len(asked) > 3 else (503, {}, b"")
        content = keys | {"Expiration": "2999-01-01T00:00:00Z"}
        return 200, {}, json.dumps(content).encode() if url.endswith("role") else b"bytes"

    with Server(answer) as server:
        for name in "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "METADATA_SERVICE_NUM_ATTEMPTS":
            monkeypatch.delenv(f"AWS_{name}", raising=False)
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)  # ours, on loopback
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        remote._filesystem.cache_clear()
        path = remote.remote_path("s3://bucket/0.tar", remote.RetryPolicy(10, 0))
        assert (path.read(0, 5), len(asked)) == (b"bytes", 4)
    remote._filesystem.cache_clear()
