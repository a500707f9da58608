"""The "ddp_fp16" strategy: DDP that sends its gradients as fp16."""

import warnings
from typing import Any

from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_fp8.comm.fp16_gradients import check_scale, register_fp16_hook


class Fp16DDPStrategy(DDPStrategy):
    """Takes `scale`, as `register_fp16_hook` does, and the options of `DDPStrategy`."""

    def __init__(self, *, scale: bool = True, **ddp_options: Any) -> None:
        for name in ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper"):
            if ddp_options.get(name) is not None:
                raise ValueError(
                    f"DDP takes one communication hook, and this strategy has its own. Leave out "
                    f"{name}, or use DDPStrategy."
                )
        super().__init__(**ddp_options)
        self.scale = check_scale(scale)

    @override
    def configure_ddp(self) -> None:
        super().configure_ddp()
        assert isinstance(self.model, DistributedDataParallel)
        if not self.scale and getattr(self.precision_plugin, "scaler", None) is not None:
            warnings.warn(
                "With scale=False, gradients that the loss scaler has enlarged saturate at 65,504, "
                "and the scaler does not see that. Leave out scale=False.",
                stacklevel=1,
            )
        register_fp16_hook(self.model, self.scale)


VARIANTS: dict[str, dict[str, Any]] = {
    "ddp_fp16": {},
    "ddp_fp16_find_unused_parameters_true": {"find_unused_parameters": True},
    "ddp_fp16_notebook": {"start_method": "fork"},
}
for _name, _options in VARIANTS.items():
    StrategyRegistry.register(_name, Fp16DDPStrategy, "DDP with fp16 gradients", True, **_options)
