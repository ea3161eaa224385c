"""Opening a model folder of format 1.

The paper's model is unchanged. Of a default model, all that was fitted in closed form is kept, and
the pretrained network takes the place of the one that was trained from scratch.
"""

import msgspec
import torch
from torch import Tensor

from dts_stream.model.folder import FORMAT, ModelInfo
from dts_stream.model.prior import statistics
from dts_stream.model.prior.seasons import HARMONICS

Weights = dict[str, Tensor]
# The folder does not say how long its history was, only whether it had twelve days.
_ROWS_WITH_CALENDAR, _ROWS_WITHOUT = 4096.0, 1024.0


def migrate_info(info: ModelInfo, base: ModelInfo) -> ModelInfo:
    if info.recipe.preset == "default":
        info = msgspec.structs.replace(
            info, recipe=base.recipe, training_steps=0, validation_vs_linear=None
        )
    else:
        shape = msgspec.structs.replace(info.recipe.shape, activation="silu")
        info = msgspec.structs.replace(
            info, recipe=msgspec.structs.replace(info.recipe, shape=shape)
        )
    return msgspec.structs.replace(info, format=FORMAT, id="")


def migrate_weights(info: ModelInfo, old: Weights, blank: Weights, base: Weights) -> Weights:
    """`blank` is the state of a new model of these channels, and `base` the pretrained one's."""
    if info.recipe.preset == "paper":
        return old
    weights = blank | base
    for number, members in enumerate(info.groups):
        prefix = f"groups.{number}."
        own = {
            name.rpartition(".")[2]: tensor
            for name, tensor in old.items()
            if name.startswith(prefix)
        }
        scalers = [(info.columns[member].centre, info.columns[member].scale) for member in members]
        centre, scale = torch.tensor(scalers, dtype=torch.float64).T[..., None]
        fitted = statistics.Statistics(
            step_ms=torch.tensor(info.step_ms),
            centre=centre,
            scale=scale,
            anchored=(own["calm"] != own["busy"]).float(),
            profile=_amplitudes(own["profile"]),
            rows=torch.tensor(_ROWS_WITH_CALENDAR if own["calendar"].any() else _ROWS_WITHOUT),
            **{name: own[name] for name in ("calm", "busy", "typical", "taps", "levels")},
        )
        weights |= {
            f"{prefix}prior.{name}": value[None] for name, value in fitted._asdict().items()
        }
    return weights


def _amplitudes(profile: Tensor) -> Tensor:
    """From the mean week as a table (bin, channel)."""
    bins, harmonics = len(profile), torch.tensor(HARMONICS)
    spectrum = torch.fft.fft(profile.T, norm="forward")[:, harmonics % bins]
    return torch.view_as_real(2 * spectrum * (2 * harmonics < bins))
