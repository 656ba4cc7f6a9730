"""What `Vision` encodes, keeps and refuses."""

import json
import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from prong.engine.device.graphs import capture_cuda_graph
from prong.engine.errors import (
    ContextTooLongError,
    EngineStoppedError,
    InternalError,
    PreparationInterruptedError,
    RequestError,
)
from prong.engine.request import go_on
from prong.engine.vision import encoder
from prong.engine.vision.feature_cache import FeatureCache
from prong.engine.vision.tower import Tower
from tests.engine.vision.oracle import SeeingRig, chat_text
from tests.support.gpu import memory_left, slow
from tests.support.images import VISION_FAMILIES, as_picture, noise_image, write_vision_model

QWEN = "qwen3_vl"
ONE, TWO = chat_text(QWEN, 1), chat_text(QWEN)
# A noise image is 35 of its tokens, with 3 levels of 64 floats each.
IMAGE_BYTES = 35 * 3 * 64 * 4


@pytest.fixture
def encoded(monkeypatch):
    """The number of tokens of each image that has gone through a tower."""
    sizes, encode = [], Tower.encode

    def counted(self, pixels, rows):
        sizes.append(len(rows))
        encode(self, pixels, rows)

    monkeypatch.setattr(Tower, "encode", counted)
    return sizes


def features(prompt):
    return [image.features.rows for image in prompt.images]


def test_an_image_is_encoded_once_also_when_sent_together(vision_model, encoded):
    rig, image, other = SeeingRig(vision_model(QWEN)), noise_image(0), noise_image(1, 32, 32)
    with ThreadPoolExecutor(6) as pool:
        prompts = list(pool.map(lambda _: rig.prompt(TWO, image, image), range(6)))
    assert len({id(rows) for each in prompts for rows in features(each)}) == 1
    del prompts
    undecodable = as_picture(image)._replace(decode=None)
    rig.vision.prompt(TWO, [as_picture(other), undecodable], go_on)
    assert encoded == [35, 16]


def test_pixels_that_are_not_kept_are_made_again(vision_model, monkeypatch):
    images = noise_image(0), noise_image(1)
    expected = features(SeeingRig(vision_model(QWEN)).prompt(TWO, *images))
    monkeypatch.setattr(encoder, "_MOST_PIXEL_BYTES", 0)
    found = features(SeeingRig(vision_model(QWEN)).prompt(TWO, *images))
    assert all(map(torch.equal, found, expected)) and not torch.equal(*found)


def test_the_cache_loses_the_least_recently_used_and_never_what_a_job_holds():
    cache = FeatureCache(3 * 40, (1,), torch.float32)

    def use(digest):
        rows = cache.claim({digest: 10})[digest]
        was_there = cache.is_filled(digest)
        cache.keep(digest, rows)
        return was_there

    assert [use(bytes([each])) for each in b"abcadacb"] == [0, 0, 0, 1, 0, 1, 1, 0]
    held = cache.claim({b"a": 10, b"x": 15})
    assert cache.claim({b"a": 10, b"y": 6}) is None
    assert cache.claim({b"a": 10, b"y": 5})[b"a"] is held[b"a"]
    del held
    assert cache.claim({b"z": 30})


def test_a_job_waits_for_the_features_that_others_hold(vision_model, monkeypatch):
    monkeypatch.setattr(encoder, "MOST_FEATURE_BYTES", IMAGE_BYTES)
    rig = SeeingRig(vision_model(QWEN))
    with pytest.raises(RequestError, match="have 70 tokens, and this worker holds 35"):
        rig.prompt(TWO, noise_image(0), noise_image(1))
    held = [rig.prompt(ONE, noise_image(0))]
    with monkeypatch.context() as patch, pytest.raises(InternalError, match="too many images"):
        patch.setattr(encoder, "LONGEST_WAIT_S", 0)
        rig.prompt(ONE, noise_image(1))
    rig.run(held[0], max_tokens=2)
    threading.Timer(0.1, held.clear).start()
    # A job that has run holds nothing, even with no collection.
    monkeypatch.setattr(encoder, "LONGEST_WAIT_S", 1.5)
    assert rig.prompt(ONE, noise_image(1)).images and not held


def test_small_chats_do_not_pass_a_large_one_that_waits_for_room(vision_model, monkeypatch):
    monkeypatch.setattr(encoder, "MOST_FEATURE_BYTES", 2 * IMAGE_BYTES)
    rig = SeeingRig(vision_model(QWEN))
    held = [rig.prompt(ONE, noise_image(0))]
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(rig.prompt, TWO, noise_image(1), noise_image(2))
        while not (rig.vision._line or large.done()):
            time.sleep(0.001)
        try:
            with pytest.raises(TimeoutError):
                rig.vision._claim({b"small": 1}, Mock(side_effect=TimeoutError))
        finally:
            held.clear()
        assert len(large.result().images) == 2 and not rig.vision._line


@pytest.mark.parametrize(("context", "words"), [(64, 0), (128, 100)])
def test_a_long_prompt_is_counted_or_refused_with_no_tower(vision_model, encoded, context, words):
    rig, images = SeeingRig(vision_model(QWEN), context=context), [noise_image(0), noise_image(1)]
    text = TWO + " dog" * words
    with pytest.raises(ContextTooLongError):
        rig.prompt(text, *images)
    ids = rig.vision.token_ids(text, [*map(as_picture, images)], go_on)
    assert len(ids) == len(rig.tokenizer.encode(text)) + 2 * 34 and not encoded


@pytest.mark.parametrize(
    ("family", "text", "problem"),
    [
        (QWEN, "<|image_pad|>" + ONE, r"holds <\|image_pad\|>, which stands for an image"),
        ("gemma3", "<image_soft_token>" + chat_text("gemma3", 1), "holds <image_soft_token>"),
        (QWEN, "Hello", "wrote 0 of its 1 images"),
        (QWEN, "Hello <|image_pad|>", "ends with an image"),
    ],
)
def test_a_text_that_would_misplace_an_image_is_refused(vision_model, family, text, problem):
    with pytest.raises(RequestError, match=problem):
        SeeingRig(vision_model(family)).prompt(text, noise_image(0))


@pytest.mark.parametrize("family", ["idefics3", QWEN, "gemma3", "gemma4_unified", "mistral3"])
def test_any_shape_of_image_is_taken_or_refused_by_its_field(vision_model, family):
    rig = SeeingRig(vision_model(family))
    for size in [(1, 1), (3, 3), (50, 1), (50, 3), (1, 50), (900, 2), (2, 900), (200, 150)]:
        try:
            prompt = rig.prompt(chat_text(family, 1), noise_image(0, *size))
        except RequestError as error:
            assert error.field == "image" and 900 in size
        else:
            assert features(prompt)[0].isfinite().all()


def test_a_job_that_fails_or_leaves_in_the_tower_harms_no_other(vision_model, monkeypatch):
    rig, image = SeeingRig(vision_model(QWEN)), noise_image(0)
    expected = features(SeeingRig(vision_model(QWEN)).prompt(ONE, image))

    def run_out(*_):
        raise torch.OutOfMemoryError

    def leave():
        raise PreparationInterruptedError

    with monkeypatch.context() as patch, pytest.raises(InternalError, match="out of memory"):
        patch.setattr(Tower, "encode", run_out)
        rig.prompt(ONE, image)
    with pytest.raises(PreparationInterruptedError):
        rig.prompt(ONE, image, tick=leave)
    assert torch.equal(*features(rig.prompt(ONE, image)), *expected)
    rig.vision.close()
    with pytest.raises(EngineStoppedError):
        rig.prompt(ONE, noise_image(1))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "gemma4_unified", "mistral3"])
def test_both_namings_of_a_checkpoint_load(vision_model, tmp_path, family):
    folders = vision_model(family), write_vision_model(tmp_path, family, published_names=False)
    older, newer = (load_file(each / "model.safetensors").keys() for each in folders)
    assert older != newer
    prompts = [SeeingRig(each).prompt(chat_text(family, 1), noise_image(0)) for each in folders]
    assert torch.equal(*(features(each)[0] for each in prompts))


QKV = "model.visual.blocks.1.attn.qkv."


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda weight: {}, "lacks the vision tower's visual.blocks.1.attn.qkv.weight"),
        (lambda weight: {"weight": weight.to(torch.float8_e4m3fn)}, "tower is quantised"),
        (lambda weight: {"qweight": weight.int()}, "tower is quantised"),
        (lambda weight: {"weight": weight[1:]}, r"has shape \[95, 32\]"),
        (None, "has no preprocessor_config.json"),
    ],
)
def test_a_model_with_no_usable_tower_serves_text(vision_model, tmp_path, change, problem, caplog):
    shutil.copytree(vision_model(QWEN), tmp_path, dirs_exist_ok=True)
    if change:
        tensors = load_file(vision_model(QWEN) / "model.safetensors")
        changed = {QKV + end: each for end, each in change(tensors.pop(QKV + "weight")).items()}
        save_file(tensors | changed, tmp_path / "model.safetensors")
    else:
        (tmp_path / "preprocessor_config.json").unlink()
    rig = SeeingRig(tmp_path)
    rig.vision.load_ahead()
    assert re.search(problem, caplog.text)
    with pytest.raises(RequestError, match=f"cannot take images: .*{problem}"):
        rig.prompt(ONE, noise_image(0))
    assert rig.run("Hello", max_tokens=2, ignore_eos=True)[0].output_tokens == 2


WORKER = """
import json, sys
from prong.engine.config import EngineConfig
from prong.engine.request import Picture, SamplingParams, go_on
from prong.service.startup import start_engine

engine = start_engine(EngineConfig(sys.argv[1], kv_cache_tokens=1024, device="cpu"))
def run(prompt):
    params = SamplingParams(temperature=0, max_tokens=4)
    return [*engine.submit(engine.prepare([prompt], params), False)][0][0].token_ids
run([5, 6])
assert not {"transformers", "torch._meta_registrations"} & sys.modules.keys()
from PIL import Image
picture = Picture(b"", lambda: Image.new("RGB", (40, 40), "red"), "")
print(json.dumps(run(engine.vision.prompt(sys.argv[2], [picture], go_on))))
engine.close()
"""


def test_a_worker_imports_transformers_only_for_its_first_image(vision_model):
    command = [sys.executable, "-c", WORKER, vision_model(QWEN), ONE]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    rig = SeeingRig(vision_model(QWEN))
    prompt = rig.prompt(ONE, Image.new("RGB", (40, 40), "red"))
    assert json.loads(done.stdout) == rig.run(prompt, temperature=0, max_tokens=4)[0].token_ids


@pytest.mark.parametrize(
    "family", ["gemma4", *map(slow, sorted(VISION_FAMILIES.keys() - {"gemma4"}))]
)
def test_a_tower_runs_on_a_gpu_during_a_capture(gpu, vision_model, family):
    rig, text = SeeingRig(vision_model(family), device=gpu, rows=4), chat_text(family, 1)
    expected = features(SeeingRig(vision_model(family)).prompt(text, noise_image(0)))
    found, count = [], torch.zeros(1, device=gpu)

    def work():
        count.add_(1)
        with ThreadPoolExecutor(1) as pool:
            found.extend(features(pool.submit(rig.prompt, text, noise_image(0)).result()))

    count.add_(1)
    capture_cuda_graph(work)()
    assert count.item() == 2
    torch.testing.assert_close(found, expected, atol=2e-2, rtol=2e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["idefics3", "qwen2_5_vl", QWEN, "gemma3", "gemma4_moe", "gemma4_unified", "mistral3"]
)
def test_the_largest_image_fits_the_planned_memory(gpu, tmp_path, family):
    # With published towers' ratios of widths.
    tower = {"hidden_size": 128, "intermediate_size": 480}
    tower |= {"head_dim": 64} if family in ("gemma4_moe", "mistral3") else {}
    asked = {"size": {"longest_edge": 128}} if family == "mistral3" else {"max_pixels": 128 * 128}
    rig = SeeingRig(
        write_vision_model(tmp_path, family, tower=tower), device=gpu, dtype=torch.bfloat16, rows=4,
        settings={"mm_processor_kwargs": asked},
    )  # fmt: skip
    rig.prompt(chat_text(family, 1), noise_image(0))
    torch.cuda.reset_peak_memory_stats()
    rig.prompt(chat_text(family, 1), noise_image(1, 128, 128))
    peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert peak <= 2 * rig.found.family.working_values


@pytest.mark.slow
def test_a_full_gpu_fails_only_the_image(gpu, vision_model):
    settings = {"mm_processor_kwargs": {"max_pixels": 10**6}}
    rig = SeeingRig(vision_model(QWEN), device=gpu, rows=4, context=2048, settings=settings)
    with memory_left(0), pytest.raises(InternalError, match="out of memory"):
        rig.prompt(ONE, noise_image(0, 320, 320))
    assert rig.prompt(ONE, noise_image(0)).images
