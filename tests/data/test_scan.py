import contextlib
import io
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.shards import (
    Link,
    contents,
    flat_png,
    open_labelled,
    open_samples,
    tar_bytes,
    write_labelled,
    write_tar,
)
from vitscale import UserError
from vitscale.data.sources.scan import MemberChoice, scan_shard


def scanned(archive):
    """Return (name, image bytes, label) for each sample. A problem counts as an error."""
    found = scan_shard(io.BytesIO(archive), len(archive), MemberChoice())
    if found.scanned.problems or found.scanned.label_problems:
        raise tarfile.ReadError
    labels = [*found.scanned.labels, None]
    return [
        (name, archive[offset : offset + size], labels[label])
        for name, (offset, size, label, _) in zip(found.names, found.rows.tolist(), strict=True)
    ]


def by_tarfile(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        files = {m.name.removeprefix("./"): tar.extractfile(m).read() for m in tar if not m.isdir()}
    labels = {
        name[:-4]: text.decode().strip() or None
        for name, text in files.items()
        if name.endswith(".cls")
    }
    images = {name: image for name, image in files.items() if name.lower().endswith(".jpg")}
    return [(name, image, labels.get(name[:-4])) for name, image in images.items()]


@st.composite
def archives(draw):
    part = st.text("ab .-é蜂", min_size=1, max_size=70).map(lambda text: f"k{text}")
    keys = draw(
        st.lists(st.lists(part, min_size=1, max_size=3).map("/".join), max_size=5, unique=True)
    )
    prefix, members = draw(st.sampled_from(["", "./"])), [("folder", None)]
    for key in keys:
        members.append(
            (
                f"{prefix}{key}.{draw(st.sampled_from(['jpg', 'JPG']))}",
                draw(st.binary(max_size=1100)),
            )
        )
        members.append((f"{prefix}{key}.cls", b"%d" % draw(st.integers(0, 999))))
    members = draw(st.permutations(members))
    for name, _ in [member for member in members if member[0].lower().endswith(".jpg")][:1]:
        members += [("soft.jpg", Link(name)), ("hard.jpg", Link(name, tarfile.LNKTYPE))]
    return tar_bytes(members, draw(st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])))


@settings(max_examples=100)
@given(archives())
def test_the_index_agrees_with_tarfile(archive):
    assert scanned(archive) == by_tarfile(archive)


def with_checksum(header):
    blank = header[:148] + b" " * 8 + header[156:]
    return blank[:148] + b"%06o\0 " % sum(blank) + blank[156:]


@settings(max_examples=300)
@given(archives(), st.data())
def test_a_mutated_archive_gives_an_error_or_a_right_index(archive, data):
    used = len(archive.rstrip(b"\0")) + 1024
    start = data.draw(st.integers(0, used))
    patch = data.draw(st.binary(min_size=1, max_size=4) | st.just(bytes(1024)))
    kept = data.draw(st.sampled_from([start, start + len(patch), start + 512]))
    mutated = archive[:start] + patch + archive[kept:]
    with contextlib.suppress(tarfile.ReadError):
        found = scanned(mutated)
        # No checksum covers contents or long names, so those may differ, but as tarfile reads them.
        assert found == by_tarfile(mutated)
        if len(mutated) == len(archive) and any(patch):
            assert len(found) == len(scanned(archive))


@settings(max_examples=300)
@given(archives(), st.data())
def test_a_header_that_lies_with_a_good_checksum_never_hangs(archive, data):
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        start = data.draw(st.sampled_from([member.offset for member in tar]))
    size = data.draw(st.sampled_from([-512, -1024, -1, 2**33, 2**80, 0, 513]))
    kind = data.draw(st.sampled_from(list(b"0125xgLKS")))
    header = bytearray(archive[start : start + 512])
    header[124:136], header[156] = tarfile.itn(size, 12, tarfile.GNU_FORMAT), kind
    mutated = archive[:start] + with_checksum(bytes(header)) + archive[start + 512 :]
    with contextlib.suppress(tarfile.ReadError):
        assert all(image in mutated for _, image, _ in scanned(mutated))


def test_members_may_have_any_order_case_and_dots(tmp_path):
    members = [
        ("./d/b.1.cls", b"4\n"),
        ("./d/._a.JPEG", b"litter"),
        ("./d/a.JPEG", b"first"),
        ("./d/b.1.png", b"second"),
        ("./d/a.json", b"{}"),
        ("d/a.CLS", b"3"),
        ("/c.img", flat_png()),
        ("c.cls", Link("d/a.CLS")),
    ]
    samples = open_samples(write_tar(tmp_path / "0.tar", members))
    assert contents(samples) == [(b"first", 3), (b"second", 4), (flat_png(), 3)]


def test_fields_with_several_dots_are_chosen_by_name(tmp_path):
    members = [("a.left.png", b"left"), ("a.right.png", b"right"), ("a.output.cls", b"2")]
    shard = write_tar(tmp_path / "0.tar", members)
    samples, _, _ = open_labelled(shard, image_field="right.png", label_field="output.cls")
    assert contents(samples) == [(b"right", 2)]


def test_a_cut_tar_is_named_wherever_the_cut_falls(tmp_path):
    shard = write_tar(tmp_path / "0.tar", [("long" * 40 + ".jpg", b"."), ("b.tar", tar_bytes([]))])
    whole = shard.read_bytes()
    needed = 4 * 512 + 512 + 10240 + 1024
    for length in range(needed):
        with pytest.raises(tarfile.ReadError):
            scanned(whole[:length])
    assert len(scanned(whole[:needed])) == 1
    shard.write_bytes(whole[:2048])
    with pytest.raises(UserError, match=r"0\.tar is not a whole tar: it is cut short"):
        open_samples(shard)


@pytest.mark.parametrize("damage", [lambda tar: tar * 2, lambda tar: tar[:2048] + bytes(2**23)])
def test_joined_or_half_downloaded_tars_are_not_read_as_short_ones(damage, tmp_path):
    shard = write_labelled(tmp_path / "0.tar", [1, 2])
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(UserError, match="is not a whole"):
        open_samples(shard)


def test_a_member_past_the_limit_is_refused_unread(tmp_path):
    info = tarfile.TarInfo("huge.jpg")
    info.size = 5 * 2**30
    with (tmp_path / "0.tar").open("wb") as file:
        file.write(info.tobuf())
        file.truncate(512 + info.size + 1024)
    with pytest.raises(UserError, match=r"huge\.jpg in .* is over the limit of 256 MiB"):
        open_samples(tmp_path)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("a.png", b"."), ("a.jpg", b"."), ("a.cls", b"1")], "a.png in .* two images of one"),
        ([("a.png", b"."), ("./a.png", b".")], "a.png in .* is in the tar twice"),
        ([("a.png", Link("/data/a.png"))], "a.png in .* is a link to .* no file in the tar"),
        ([("a.png", Link("b.png")), ("b.png", Link("a.png"))], "is a link"),
        ([("a.tar", tar_bytes([("b.png", b".")])[:1024])], "in its member 'a.tar', it is cut"),
        ([("a.npy", b".")], "hold no images. They hold files such as 'a.npy'"),
        ([], "hold no images"),
    ],
)
def test_bad_members_are_named(members, message, tmp_path):
    with pytest.raises(UserError, match=message):
        open_samples(write_tar(tmp_path / "0.tar", members))


def test_a_link_to_a_folder_outside_is_not_passed_over(tmp_path):
    shard = write_tar(tmp_path / "0.tar", [("ant/0.png", b"."), ("bee", Link("/data/bee"))])
    with pytest.raises(UserError, match=r"bee in .* is a link to"):
        open_samples(shard)


def test_a_hard_link_to_an_image_without_a_suffix_is_a_sample(tmp_path):
    members = [("a", flat_png()), ("b", Link("a", tarfile.LNKTYPE))]
    assert len(open_samples(write_tar(tmp_path / "0.tar", members))) == 2


def test_masks_beside_unlabelled_images_are_no_samples(tmp_path):
    members = [(f"{n}.{field}", field.encode()) for n in range(3) for field in ("png", "seg.png")]
    shard = write_tar(tmp_path / "0.tar", members)
    with pytest.raises(UserError, match=r"0\.seg\.png in .* second image"):
        open_samples(shard)
    for field in "png", "seg.png":
        images = [image for image, _ in contents(open_samples(shard, image_field=field))]
        assert images == [field.encode()] * 3
