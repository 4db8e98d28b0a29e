"""A model's files from the Hugging Face Hub, through its cache."""

import re
from contextlib import suppress
from pathlib import Path

from vitscale.errors import Unreachable, UserError
from vitscale.weights.importing.files import CONFIG, PREPROCESSOR, WEIGHT_FILES, parts_of

_ID = re.compile(r"(?:hf[-_]hub:|hf://)?(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)


def match_id(name: str) -> re.Match[str] | None:
    """ORG/MODEL, or ORG/MODEL@REVISION. A mistyped runs/name must not be taken for one."""
    match = _ID.fullmatch(name)
    return match if match and not Path(name).parent.is_dir() else None


def download(name: str) -> Path:
    """The folder that holds them."""
    match = match_id(name)
    if not match:
        raise Unreachable(f"No model at {name}: there is no such file or folder.")

    from huggingface_hub import errors, hf_hub_download

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(match[1], file, revision=match[2]))

    try:
        folder = fetch(CONFIG).parent
        with suppress(errors.EntryNotFoundError):
            fetch(PREPROCESSOR)
        for file in WEIGHT_FILES:
            with suppress(errors.EntryNotFoundError):
                weights = fetch(file)
                break
        else:
            raise UserError(f"{name} has none of {', '.join(WEIGHT_FILES)} on the Hub.")
        for part in parts_of(weights) if weights.suffix == ".json" else ():
            fetch(part)
    except UserError:
        raise
    except Exception as error:  # the client's own, and its HTTP library's
        reason = str(error).partition("\n")[0]
        raise Unreachable(
            f"No model at {name}: it is no file or folder, and the Hugging Face Hub says: {reason}"
        ) from error
    return folder
