"""transformers' image processors and vision towers. Importing it takes seconds."""

from collections.abc import Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

# A worker starts without these two, and transformers' models need them.
import torch._meta_registrations
import torch.export
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..checkpoint.json_fields import JsonFields
from ..checkpoint.tensors import Checkpoint, StoredTensor, read_tensor
from ..errors import StartupError
from ..streams import side_stream
from .family import Pixels, VisionFamily

# The first two could choose kernels from the Hub.
_IGNORED_FIELDS = ("attn_implementation", "experts_implementation", "quantization_config")
# What stands before a name in a checkpoint, as transformers 5 and 4 wrote it.
_TOPS = ("model.", "")
# What 4-bit formats call a weight.
_PACKED = ("qweight", "weight_packed")
# On Hopper torch would take cuDNN's, which builds a plan for each new size of image.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def make_processor(family: VisionFamily) -> Any:
    return getattr(transformers, family.processor_class).from_dict(dict(family.settings))


def empty_tower(family: VisionFamily, config: JsonFields) -> Any:
    """transformers' model with only the parts that make features, on the meta device."""
    values = {
        name: each
        for name, each in config.values.items()
        if name.lstrip("_") not in _IGNORED_FIELDS
    }
    config_class = transformers.CONFIG_MAPPING[values["model_type"]]
    with torch.device("meta"):
        # Any other dtype would be every thread's default meanwhile.
        model = transformers.AutoModel.from_config(
            config_class.from_dict(deepcopy(values)), dtype=torch.float32,
            attn_implementation="sdpa", experts_implementation="eager",
        )  # fmt: skip
    for name in dict(model.named_children()).keys() - family.parts:
        delattr(model, name)
    return model.eval()


class Tower:
    """A vision tower and its projector, with their weights. One thread makes it and uses it.

    On a GPU it has a stream of its own. It never waits for the whole device, which would break a
    graph that the engine is capturing.
    """

    def __init__(
        self, family: VisionFamily, config: JsonFields, files: Sequence[Path], dtype: torch.dtype,
        device: torch.device,
    ) -> None:  # fmt: skip
        self._family, self._device = family, device
        self._stream = side_stream(device) if device.type == "cuda" else None
        self._model = model = empty_tower(family, config)
        checkpoint = Checkpoint(files)
        stored = {
            name: self._find(checkpoint, name).expect(each.shape)
            for name, each in model.state_dict().items()
        }
        _compute_buffers(model, stored)
        with self._on_stream():
            weights = {name: read_tensor(each).to(device, dtype) for name, each in stored.items()}
            model.load_state_dict(weights, assign=True)
            model.requires_grad_(False).to(device)

    @torch.inference_mode()
    def encode(self, pixels: Pixels, rows: Tensor) -> None:
        """Writes one image's features into host memory: [tokens, levels, hidden_size]."""
        with self._on_stream(), sdpa_kernel(_ATTENTION):
            tensors = {name: each for name, each in pixels.items() if isinstance(each, Tensor)}
            inputs = {name: each.to(self._device) for name, each in tensors.items()}
            levels = self._family.encode(self._model, inputs)
            rows.copy_(torch.stack(levels, dim=1).view(rows.shape))

    def _on_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def _find(self, checkpoint: Checkpoint, name: str) -> StoredTensor:
        names = [top + each for each in (name, self._family.older_name(name)) for top in _TOPS]
        found = next(filter(None, map(checkpoint.get, names)), None)
        if found and found.is_float:
            return found
        modules = (each.removesuffix("weight") for each in names)
        if found or any(module + end in checkpoint for module in modules for end in _PACKED):
            raise StartupError(
                f"its vision tower is quantised ({name}), which is not supported: "
                "use a checkpoint that keeps the tower in 16 bits"
            )
        raise StartupError(f"its checkpoint lacks the vision tower's {name}")


def _compute_buffers(model: Any, stored: Container[str]) -> None:
    """Gives values to the buffers that no checkpoint holds, such as a rope's frequencies."""
    for prefix, module in model.named_modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if f"{prefix}.{name}" not in stored:
                module.register_buffer(name, torch.empty_like(buffer, device="cpu"), False)
    # The weights are still on the meta device, where this does nothing.
    model.initialize_weights()
