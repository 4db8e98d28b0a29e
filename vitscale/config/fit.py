"""The settings that a run may leave open, once they are chosen."""

from pydantic import BaseModel

from vitscale.config.model import Recompute
from vitscale.config.run import Config


class Fit(BaseModel, frozen=True):
    micro_batch_size: int
    recompute: Recompute
    recompute_blocks: int | None
    chosen_for: str = ""  # the devices, and how DeepSpeed shares the state among them

    def applied_to(self, config: Config) -> Config:
        return config.with_model(recompute=self.recompute, recompute_blocks=self.recompute_blocks)
