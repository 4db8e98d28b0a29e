"""wids's list of shards: {wids_version: 1, shardlist: [{url, nsamples}]}."""

from typing import Literal

from pydantic import BaseModel, ValidationError

from vitscale.data.finding.side_files import Claim
from vitscale.data.storage import LocalPlace, Patience, Place, locate
from vitscale.data.text import read_text
from vitscale.errors import UserError


class _Entry(BaseModel):
    url: str
    nsamples: int | None = None


class _ShardList(BaseModel):
    wids_version: Literal[1]
    shardlist: list[_Entry]
    base: str = ""
    datasets: tuple[()] = ()  # lists within lists would be left out without a word


def is_shard_list(place: Place) -> bool:
    return b'"wids_version"' in place.content()


def read_shard_list(place: Place, patience: Patience) -> list[tuple[Place, Claim]]:
    try:
        content = _ShardList.model_validate_json(read_text(place))
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(
            f"{place} is not a wids list of shards: {'.'.join(map(str, first['loc']))}: "
            f"{first['msg']}. For any other side file, give its folder."
        ) from error

    def resolve(url: str, base: Place) -> Place:
        if not url.startswith(("pipe:", "/")) and "://" not in url:
            return base.child(url) if url else base
        found = locate(url, patience)
        if not isinstance(found, Place):
            raise UserError(
                f"{place} names the command {found}. A command from a side file is never run: "
                "if you trust it, type it yourself."
            )
        if isinstance(found, LocalPlace) and not isinstance(place, LocalPlace):
            raise UserError(f"{place} is remote, so it may not name the local file {found}.")
        return found

    base = resolve(content.base, place.parent)
    return [(resolve(e.url, base), Claim(place.name, e.nsamples)) for e in content.shardlist]
