"""The few calls of vLLM that the peer makes, with no model: each step gives each job a token.

It checks that a feature's files are where its settings say. With a head, a job's last step gives
two tokens.
"""

from pathlib import Path
from types import SimpleNamespace

__version__ = "stand-in"
SamplingParams = SimpleNamespace


class LLM:
    def __init__(
        self, model, max_model_len, max_logprobs, *, speculative_config=None, enable_lora=False,
        max_lora_rank=16, max_loras=1, limit_mm_per_prompt=None,
    ):  # fmt: skip
        self.llm_engine = self.renderer = self
        self._model, self._jobs, self._head = Path(model), {}, speculative_config
        self._slots, self._limits = max_loras * enable_lora, limit_mm_per_prompt
        if self._head:
            assert self._head.keys() == {"method", "model", "num_speculative_tokens"}
            assert "speculators_config" in Path(self._head["model"], "config.json").read_text()

    def generate(self, prompt, params, use_tqdm):
        print("a line of its own log")

    def beam_search(self, prompts, params, concurrency_limit):
        return [SimpleNamespace(sequences=[prompt] * params.beam_width) for prompt in prompts]

    def render_chat(self, conversations, chat_params):
        [[message]] = conversations
        assert (self._model / "preprocessor_config.json").exists()
        photos = sum(part["type"] == "image_url" for part in message["content"])
        assert 1 <= photos <= self._limits["image"]
        return conversations, [{"prompt_token_ids": [0]}]

    def add_request(self, name, prompt, params, lora_request=None):
        assert prompt["prompt_token_ids"]
        if lora_request:
            assert 1 <= lora_request.lora_int_id <= self._slots
            assert Path(lora_request.lora_path, "adapter_model.safetensors").exists()
        self._jobs[name] = params

    def step(self):
        for name, params in list(self._jobs.items()):
            tokens = 2 if self._head and params.max_tokens == 2 else 1
            params.max_tokens -= tokens
            if finished := not params.max_tokens:
                del self._jobs[name]
            choices = [SimpleNamespace(token_ids=[0] * tokens)] * getattr(params, "n", 1)
            yield SimpleNamespace(request_id=name, outputs=choices, finished=finished)
