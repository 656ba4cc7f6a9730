"""Jobs with different adapters share steps and slots, and get the answers that they get alone."""

import random
from concurrent.futures import Future

import pytest
import torch
from safetensors.torch import load_file

from prong.engine.adapters import bank, copier
from prong.engine.scheduling.adapter_slots import PATIENCE, AdapterSlots
from tests.support.adapters import check_slots, with_adapters, write_adapters
from tests.support.gpu import launches, slow
from tests.support.models import FAMILIES, write_tiny_model
from tests.support.rig import Rig, assert_same_choices, choices

PROMPT = random.Random(0).choices(range(3, 512), k=35)
SCORED = {"logprobs": 2, "seed": 1, "ignore_eos": True}
NAMES = ["a", None, "b", "c"]


@pytest.fixture(scope="module")
def modules(tiny, tmp_path_factory):
    return write_adapters(tiny, tmp_path_factory.mktemp("adapters"))


def together(rig, jobs):
    replies = [rig.submit(prompt, **params) for prompt, params in jobs]
    while rig.stepper.busy:
        rig.step()
        check_slots(rig.scheduler, rig.runner.adapter_slots)
    rig.drain()
    return [*map(choices, replies)]


def test_adapters_never_share_cached_keys(tiny, modules):
    rig = Rig(tiny, equip=with_adapters(tiny, modules | {"twin": modules["a"]}))
    names = [*NAMES, "twin"]
    first, again = (
        [rig.run(PROMPT, adapter=name, max_tokens=2, **SCORED) for name in names] for _ in range(2)
    )
    assert [each.cached_tokens for [each] in first + again] == [0] * 5 + [32] * 5
    assert len({next(iter(each.logprobs)).logprob for [each] in first}) == 4
    for pair in zip(first, again, strict=True):
        assert_same_choices(*pair)


@pytest.mark.parametrize(("family", "slots"), [("llama", 1), ("qwen3_5", 2)])
def test_swaps_change_no_answer_with_choices_beams_and_preemption(
    tmp_path, monkeypatch, family, slots
):
    monkeypatch.setattr(copier, "_PIECE_BYTES", 4096)
    model = write_tiny_model(tmp_path / "model", **FAMILIES[family])
    modules = write_adapters(model, tmp_path)
    kinds = [{}, {"n": 3}, {"n": 2, "use_beam_search": True}]
    jobs = [
        (
            PROMPT[: 30 - at % 3],
            SCORED | kinds[at % 3] | {"adapter": NAMES[at % 4], "max_tokens": 9},
        )
        for at in range(7)
    ]
    roomy = Rig(model, equip=with_adapters(model, modules), prefix_caching=False)
    sizes = {"pages": 9, "context": 64, "prefill_tokens": 24, "draft_tokens": 8}
    tight = Rig(model, equip=with_adapters(model, modules, slots), **sizes)
    for found, (prompt, params) in zip(together(tight, jobs), jobs, strict=True):
        assert_same_choices(found, roomy.run(prompt, **params))
    assert tight.scheduler.preemptions or family != "llama"


@pytest.mark.parametrize("family", ["llama", slow("qwen3_5")])
def test_the_same_bits_on_a_gpu_and_the_same_launches_without_an_adapter(gpu, tmp_path, family):
    model = write_tiny_model(tmp_path / "model", **FAMILIES[family])
    modules = write_adapters(model, tmp_path)
    options = {"dtype": torch.bfloat16, "prefill_tokens": 12, "rows": 4, "prefix_caching": False}
    jobs = [(PROMPT[:9], SCORED | {"adapter": name, "max_tokens": 4}) for name in NAMES]
    rigs = [Rig(model, device=gpu, **options)]
    rigs += [
        Rig(model, device=gpu, equip=with_adapters(model, modules, n), **options) for n in (3, 2)
    ]
    plain, roomy, tight = rigs
    seen = []
    for rig in (plain, roomy):
        with launches() as kernels:
            seen.append((rig.run(jobs[1][0], **jobs[1][1]), kernels))
    assert_same_choices(seen[0][0], seen[1][0], 0)
    assert seen[0][1] == seen[1][1]

    alone = [roomy.run(prompt, **params) for prompt, params in jobs]
    for pair in zip(together(tight, jobs + jobs[:1]), alone + alone[:1], strict=True):
        assert_same_choices(*pair, 0)
    on_cpu = Rig(model, equip=with_adapters(model, modules))
    for rig in (tight, on_cpu):
        rig.run(PROMPT[:9], max_tokens=0, prompt_logprobs=0, adapter="a")
    assert (tight.logits[:8].cpu() - on_cpu.logits[:8]).norm() < 0.04 * on_cpu.logits[:8].norm()


def test_merging_a_few_rows_at_a_time(device, tiny, modules, monkeypatch):
    monkeypatch.setattr(bank, "_MERGED_AT_ONCE", 1000)
    rigs = Rig(tiny), Rig(tiny, device=device, equip=with_adapters(modules["a"], {}))
    before, after = (rig.runner.decoder.network.layers[1].parts[0].qkv.matrix for rig in rigs)
    tensors = load_file(f"{modules['a']}/adapter_model.safetensors")
    name = "base_model.model.model.layers.1.self_attn.{}_proj.lora_{}.weight".format
    gains = [tensors[name(each, "B")].float() @ tensors[name(each, "A")].float() for each in "qkv"]
    torch.testing.assert_close(after.values.cpu(), before.values + 2 * torch.cat(gains))


def test_a_copy_waits_for_the_steps_that_are_queued(gpu):
    slots = torch.zeros(1, 1, 64, device=gpu)
    sender, read = copier.SlotCopier(slots), torch.ones_like(slots)
    pieces = sender.staged(torch.full((1, 64), 5.0))
    torch.cuda.synchronize()
    read.copy_(slots, non_blocking=True)
    sender.send(pieces, 0).result()
    assert not read.any() and (slots == 5).all()


@pytest.mark.slow
def test_no_job_meets_a_kernel_that_the_start_did_not_load(gpu, tiny, modules):
    equip = with_adapters(tiny, {"c": modules["c"]})
    rig = Rig(tiny, device=gpu, dtype=torch.bfloat16, prefill_tokens=12, rows=4, equip=equip)
    with launches() as loaded:
        rig.runner.load_kernels()
    with launches() as used:
        rig.run(PROMPT, adapter="c", max_tokens=2)
    assert "_shrink" in dict(used) and used <= loaded


def test_a_slow_copy_holds_no_other_job_back(tiny, modules, monkeypatch):
    rig, copy = Rig(tiny, equip=with_adapters(tiny, modules, slots=2)), Future()
    send = copier.SlotCopier.send
    monkeypatch.setattr(copier.SlotCopier, "send", lambda *given: send(*given) and copy)
    waiting, *others = (rig.submit(PROMPT, adapter=name, max_tokens=3) for name in ("c", None, "b"))
    for _ in range(6):
        rig.step()
    assert [*rig.stepper.calls] == [waiting] and all(map(choices, others))
    copy.set_result(None)
    rig.drain()
    assert choices(waiting)


class Device:
    """Slots whose copies end some steps after they are sent."""

    def __init__(self, names):
        self.contents, self.copies = list(names), []

    def send(self, name, slot):
        self.contents[slot] = None
        self.copies.append((name, slot, Future()))
        return self.copies[-1][2]

    def end_a_copy(self):
        name, slot, future = self.copies.pop(0)
        self.contents[slot] = name
        future.set_result(None)


@pytest.mark.parametrize("seed", range(6))
def test_no_adapter_starves_under_steady_load_on_the_others(seed):
    draw, names, count, longest = random.Random(seed), "abcdef", 1 + seed % 3, 20
    device = Device(names[:count])
    slots, queued, running, waits = AdapterSlots(names, count, device), [], [], []
    for step in range(1500):
        arriving = [*names[:count], *draw.choices(names, k=draw.random() < 0.03)]
        queued += [(step, slots.find(name)) for name in arriving]
        if device.copies and draw.random() < 0.7:
            device.end_a_copy()
        slots.begin_step()
        for job in [job for job in queued if job[1].ask()]:
            queued.remove(job)
            job[1].hold()
            running.append((step + draw.randint(5, longest), job[1]))
            waits.append(step - job[0])
        assert all(device.contents[adapter.slot] == adapter.name for _, adapter in running)
        for job in [job for job in running if job[0] == step]:
            running.remove(job)
            job[1].release()
    waits += [step - job[0] for job in queued]
    assert PATIENCE < max(waits) < PATIENCE + len(names) * (longest + 10)
