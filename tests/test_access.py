"""Who may read what vitscale writes."""

import gzip
import os
import struct

import pytest
import torch

from tests.support.commands import succeed
from tests.support.models import save_small_model
from tests.support.runs import tiny_config
from tests.support.shards import open_samples, write_files, write_labelled
from vitscale import UserError
from vitscale.cluster.submission import Submission
from vitscale.config.slurm import SlurmConfig
from vitscale.store.access import keep_compile_caches_private, private_folder
from vitscale.store.run_folder import RunFolder
from vitscale.weights.tensor_files import write_tensor_file

ACL = "system.posix_acl_access"
# In Linux's form: rwx for the owner, r-x for user 1234 and the mask, and nothing for the rest.
ENTRIES = (1, 7, -1), (2, 5, 1234), (4, 0, -1), (16, 5, -1), (32, 0, -1)
ONE_MORE_READER = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *e) for e in ENTRIES)


def mode(path):
    return path.stat().st_mode & 0o7777


def readable_by_others(folder):
    """Return the files that someone else could reach from `folder` and read."""
    found = []
    for path in folder.iterdir():
        if path.is_dir() and mode(path) & 0o011:
            found += readable_by_others(path)
        elif path.is_file() and mode(path) & 0o044:
            found.append(path)
    return found


@pytest.fixture(autouse=True)
def _usual_umask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VITSCALE_CACHE", str(tmp_path / "cache"))
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize("words", ["pack 0.tar out --workers 1", "export model out --format timm"])
def test_an_output_folder_keeps_its_mode_group_and_acl(words, tmp_path):
    save_small_model(tmp_path / "model")
    write_labelled(tmp_path / "0.tar", [0, 1])
    (out := tmp_path / "out").mkdir()
    os.chown(out, -1, group := 1234 if os.geteuid() == 0 else os.getgroups()[-1])
    out.chmod(0o2750)
    os.setxattr(out, ACL, ONE_MORE_READER)
    succeed(*words.split())
    assert (mode(out), os.getxattr(out, ACL)) == (0o2750, ONE_MORE_READER)
    assert {path.stat().st_gid for path in (out, *out.iterdir())} == {group}


@pytest.mark.parametrize("umask", [0o077, 0o022])
def test_a_tensor_file_follows_the_umask_and_not_its_folder(umask, tmp_path):
    tmp_path.chmod(0o1777)
    os.umask(umask)
    write_tensor_file(tmp_path / "f", {"a": torch.ones(1)})
    assert mode(tmp_path / "f") == 0o666 & ~umask


def test_the_cache_is_private(tmp_path):
    shard = write_labelled(tmp_path / "0.tar", [0, 1])
    (tmp_path / "1.tar.gz").write_bytes(gzip.compress(shard.read_bytes()))
    (tmp_path / "cache" / "staged").mkdir(parents=True)  # as a release left it
    for source in "1.tar.gz", "pipe:cat 0.tar":
        open_samples(source)
    assert len(list(tmp_path.glob("cache/staged/*.tar"))) == 2
    assert readable_by_others(tmp_path / "cache") == []


def test_a_jobs_secrets_are_private_and_a_plugins_hidden_files_stay_behind(
    train_shards, tmp_path, monkeypatch
):
    write_files(tmp_path, {"own_tools/__init__.py": "", "own_tools/.env": "KEY=SECRET"})
    monkeypatch.syspath_prepend(tmp_path)
    config = tiny_config(train_shards, flags={"plugins": "own_tools"})
    slurm = SlurmConfig(setup=("export WANDB_API_KEY=SECRET",))
    submission = Submission.create(RunFolder.create("run"), config, slurm)
    assert readable_by_others(tmp_path / "run") == []
    assert [path.name for path in submission.plugins.glob("own_tools/*")] == ["__init__.py"]


def test_code_is_never_loaded_from_a_folder_that_others_could_write_to(tmp_path, monkeypatch):
    (planted := tmp_path / f"vitscale-{os.getuid()}").mkdir()
    planted.chmod(0o777)
    monkeypatch.setattr(os, "environ", {"SLURM_TMPDIR": str(tmp_path), "TRITON_CACHE_DIR": "mine"})
    keep_compile_caches_private()
    used = tmp_path / f"{planted.name}-{os.getuid()}"
    assert (os.environ["TORCHINDUCTOR_CACHE_DIR"], mode(used)) == (str(used / "inductor"), 0o700)
    assert os.environ["TRITON_CACHE_DIR"] == "mine"

    used.rmdir()
    used.symlink_to(planted)
    with pytest.raises(UserError, match="anyone can write to it"):
        private_folder(planted)
