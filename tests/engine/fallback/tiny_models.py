"""Tiny random models of any architecture, and engines that run them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from prong.engine.config import EngineConfig
from prong.engine.request import SamplingParams
from prong.service.startup import load_engine
from tests.support.rig import choices
from tests.support.tokenizers import write_byte_level_tokenizer

SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


def tiny_config(model_type, **fields):
    return AutoConfig.for_model(model_type, **SIZES | fields)


@torch.no_grad()
def save_random(folder, config):
    """Returns the oracle. Its weights are large enough for the context to matter."""
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", dtype=torch.float32
    ).eval()
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            weight.copy_(noise / weight.shape[-1] ** 0.5)
        else:
            weight.copy_(0.2 * noise + ("bias" not in name))
    model.save_pretrained(folder)
    write_byte_level_tokenizer(folder)
    return model.requires_grad_(False)


def start(model, **settings):
    small = {"kv_cache_tokens": 1024, "max_num_seqs": 16, "max_num_batched_tokens": 23}
    return load_engine(EngineConfig(str(model), **{"dtype": "float32", **small, **settings}))


def run_together(engine, jobs):
    """Each job is (prompt, params)."""
    requests = [engine.prepare([prompt], SamplingParams(**params)) for prompt, params in jobs]
    return [choices(reply) for reply in [engine.submit(request, False) for request in requests]]


def assert_logprobs(model, prompt, choice, tolerance=2e-4):
    ids = torch.tensor([prompt + choice.token_ids])
    exact = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    found = torch.tensor([[logprob for _, logprob in each.top] for each in choice.logprobs])
    torch.testing.assert_close(found, exact.topk(found.shape[1]).values, atol=tolerance, rtol=0)
