"""Set the permissions of the files that vitscale writes.

A new output follows the user's umask, and one that replaces another keeps that one's access. What
only vitscale reads, such as a cache or a job's script, is private to the user.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

from vitscale.errors import UserError

PRIVATE_FOLDER, PRIVATE_FILE = 0o700, 0o600
_ACLS = "system.posix_acl_access", "system.posix_acl_default", "system.nfs4_acl"


def copy_access(old: Path, new: Path) -> None:
    """Give `new` the owner, group, ACL and mode of `old`, or less where that isn't allowed."""
    found = old.stat()
    mode = stat.S_IMODE(found.st_mode)
    with suppress(OSError):  # Only root may give a file away.
        os.chown(new, found.st_uid, -1)
    with suppress(OSError):
        os.chown(new, -1, found.st_gid)
    if new.stat().st_gid != found.st_gid:
        mode &= ~stat.S_IRWXG
    for name in _ACLS:
        with suppress(OSError):  # There is no such ACL, or the file system has none.
            os.removexattr(new, name)
        with suppress(OSError):
            os.setxattr(new, name, os.getxattr(old, name))
    set_mode(new, mode)


def set_mode(path: Path, mode: int) -> None:
    """Change the mode, unless the file system has none, as a mounted bucket may not."""
    with suppress(PermissionError, NotImplementedError):
        path.chmod(mode)


def private_folder(path: Path) -> Path:
    """Return a folder that only this user can enter: `path`, or else `path`-UID.

    A folder that is another user's, or that others could have written to, is never used.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    for folder in path, path.with_name(f"{path.name}-{os.getuid()}"):
        with suppress(FileExistsError):
            folder.mkdir(PRIVATE_FOLDER)
        found = folder.lstat()
        is_ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()
        if is_ours and not found.st_mode & stat.S_IWOTH:
            if stat.S_IMODE(found.st_mode) & ~stat.S_ISGID != PRIVATE_FOLDER:
                folder.chmod(PRIVATE_FOLDER)
            return folder
    raise UserError(
        f"{folder} is another user's, or anyone can write to it, so it isn't used. Remove it."
    )


def keep_compile_caches_private() -> None:
    """Put torch's and Triton's caches on this node's disk, unless the user has chosen a folder.

    Code is loaded from them. By default they may be in a folder that another user has made, or in
    a shared home, where many nodes would race to write.
    """
    root = Path(os.environ.get("SLURM_TMPDIR", "/tmp"), f"vitscale-{os.getuid()}")
    for name, variable in ("inductor", "TORCHINDUCTOR_CACHE_DIR"), ("triton", "TRITON_CACHE_DIR"):
        given = os.environ.get(variable, "")
        # torch writes its default into the environment, which a job then inherits.
        if not given or Path(given).name.startswith("torchinductor_"):
            os.environ[variable] = str(private_folder(root) / name)
