"""The settings that a run may leave open, once they are chosen."""

from pydantic import BaseModel

from vitscale.config.model import ModelConfig, Recompute


class Fit(BaseModel, frozen=True):
    micro_batch_size: int
    recompute: Recompute
    recompute_blocks: int | None
    chosen_for: str = ""  # the devices, and how DeepSpeed shares the state among them

    def applied_to(self, model: ModelConfig) -> ModelConfig:
        return model.model_copy(update=self.model_dump(include={"recompute", "recompute_blocks"}))
