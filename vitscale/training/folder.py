"""The run folder."""

import itertools
import json
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vitscale.config import to_yaml
from vitscale.errors import UserError
from vitscale.files import write_text
from vitscale.training.plan import Plan


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, output: str | None) -> "RunFolder":
        """The folder `output`, or else a fresh one under runs/."""
        try:
            path = Path(output).expanduser() if output else _fresh_folder()
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Can't make the run folder: {error}. Change --output.") from error
        return cls(path.absolute())

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def model(self) -> Path:
        return self.path / "model"

    def record_settings(self, plan: Plan) -> None:
        write_text(self.path / "config.yaml", to_yaml(plan.config))
        write_text(self.path / "deepspeed.json", json.dumps(plan.layout.deepspeed, indent=2))


def _fresh_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count():
        path = Path("runs", f"{stamp}-{attempt}" if attempt else stamp)
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path
