"""Chats with images give transformers' ids, logits and greedy tokens."""

import pytest
from PIL import Image, ImageDraw
from transformers import AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

from prong.engine.checkpoint.hub import fetch_weights
from prong.engine.config import EngineConfig
from tests.engine.vision.oracle import (
    SeeingRig,
    assert_generates_as,
    chat_text,
    load_model,
    tiny_inputs,
)
from tests.support.images import SMOL_VLM, VISION_FAMILIES, noise_image


def spy_on_chunks(rig):
    """The list that will hold the positions of each chunk of a prompt with images."""
    chunks, forward = [], rig.runner.forward

    def spy(plan):
        chunks.extend(span.positions for span in plan.images)
        forward(plan)

    rig.runner.forward = spy
    return chunks


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_two_images_in_chunks(vision_model, family):
    folder, text = vision_model(family), chat_text(family)
    images = [noise_image(0), noise_image(1, 30, 61)]
    budget = {"gemma3": 40, "gemma4_moe": 68, "gemma4_unified": 68}.get(family, 23)
    rig = SeeingRig(folder, prefill_tokens=budget)
    prompt, chunks = rig.prompt(text, *images), spy_on_chunks(rig)
    assert_generates_as(load_model(folder), tiny_inputs(folder, family, text, images), rig, prompt)
    first = prompt.images[0]
    assert first.start < budget < first.stop
    assert chunks[0].stop == (first.start if first.is_bidirectional else budget)


def test_smolvlm_with_its_real_weights():
    image = Image.new("RGB", (300, 200), "white")
    ImageDraw.Draw(image).ellipse((80, 30, 220, 170), "red")
    size = {"longest_edge": 512}
    rig = SeeingRig(SMOL_VLM, prefill_tokens=50, settings={"mm_processor_kwargs": {"size": size}})
    folder = fetch_weights(EngineConfig(SMOL_VLM))[0].parent
    processor = Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(folder, size=size),
        AutoTokenizer.from_pretrained(folder),
        image_seq_len=64,
    )
    text = "<|im_start|>User:<image>What colour is the circle?<end_of_utterance>\nAssistant:"
    inputs, prompt = processor(image, text, return_tensors="pt"), rig.prompt(text, image)
    choice = assert_generates_as(load_model(folder), inputs, rig, prompt, tolerance=1e-3)
    assert "red" in choice.text.lower()
