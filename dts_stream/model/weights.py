"""A model's weights, to and from the bytes that its folder holds."""

from pathlib import Path

import safetensors.torch

from dts_stream.errors import DtsError
from dts_stream.model import folder, migration
from dts_stream.model.devices import seeded
from dts_stream.model.folder import BASE, ModelInfo, Reader
from dts_stream.model.guided import GuidedModel
from dts_stream.model.paper import PaperModel


def load(
    path: str | Path, info: ModelInfo, read: Reader | None
) -> tuple[ModelInfo, GuidedModel | PaperModel]:
    """Checked against the folder's `info`. One of an earlier format is migrated, as is its info."""
    raw = folder.read_file(path, folder.WEIGHTS, read)
    if info.signed(raw).id != info.id:
        raise DtsError(f"the model in {path} is damaged or edited; restore or retrain")
    weights, released = safetensors.torch.load(raw), info.format < folder.FORMAT
    if released:
        info = migration.migrate_info(info, folder.read_info(BASE))
    with seeded(0):
        model = PaperModel(info) if info.recipe.preset == "paper" else GuidedModel(info)
    if released:
        base = safetensors.torch.load(folder.read_file(BASE, folder.WEIGHTS))
        weights = migration.migrate_weights(info, weights, model.state_dict(), base)
    model.load_state_dict(weights)
    return info, model


def dump(model: GuidedModel | PaperModel) -> bytes:
    state = model.state_dict()
    state |= {name: state[name].half() for name in state if name.startswith("nowcaster.")}
    return safetensors.torch.save({name: state[name].cpu().contiguous().clone() for name in state})
