"""Random LoRA adapters for any tiny model, with no peft, and a rig that serves them.

modules = write_adapters(model, folder)
rig = Rig(model, equip=with_adapters(model, modules, slots=2))
rig.run(prompt, adapter="a")
"""

from benchmarks.synthetic_adapter import write_adapter
from prong.engine.adapters.bank import merge_adapter, open_bank
from prong.engine.adapters.files import find_adapters
from prong.engine.config import EngineConfig

# They differ in their blocks of ranks, and in the modules and the layers that they change.
KINDS = {
    "a": {"rank": 8},
    "b": {"rank": 20, "targets": r"(q|v|qkv|up)_proj|in_proj_(z|a|ba)$"},
    "c": {"rank": 16, "targets": r"layers\.0\."},
}


def write_adapters(model, folder):
    """Returns `lora_modules`."""
    return {
        name: str(write_adapter(model, folder / name, seed=seed, **options))
        for seed, (name, options) in enumerate(KINDS.items())
    }


def with_adapters(model, modules, slots=8, **settings):
    """A rig's `equip`. As MODEL_NAME, `model` may be an adapter of the rig's model."""
    found = find_adapters(
        EngineConfig(str(model), lora_modules=modules, max_loras=slots, **settings)
    )

    def equip(network, capacity):
        merge_adapter(found, network)
        return {"adapters": open_bank(found, network, capacity.tokens)}

    return equip


def check_slots(scheduler, slots):
    """Each adapter is held by just the groups that have started with it, in a slot of its own."""
    started = [group.adapter for group in scheduler.groups if group.stem]
    for adapter in slots.adapters.values():
        assert adapter.holders == started.count(adapter)
        assert not adapter.holders or (adapter.slot >= 0 and not adapter.is_arriving)
    taken = [adapter.slot for adapter in slots.adapters.values() if adapter.slot >= 0]
    assert sorted(taken) == list(range(len(taken)))
