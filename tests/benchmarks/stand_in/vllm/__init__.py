"""The few calls of vLLM that the peer makes, with no model: each step gives each job a token."""

from types import SimpleNamespace

__version__ = "stand-in"
SamplingParams = SimpleNamespace


class LLM:
    def __init__(self, model, **limits):
        self.llm_engine = self
        self._jobs = {}

    def generate(self, prompt, params, use_tqdm):
        print("a line of its own log")

    def beam_search(self, prompts, params, concurrency_limit):
        return [SimpleNamespace(sequences=[prompt] * params.beam_width) for prompt in prompts]

    def add_request(self, name, prompt, params):
        self._jobs[name] = params

    def step(self):
        for name, params in list(self._jobs.items()):
            params.max_tokens -= 1
            if finished := not params.max_tokens:
                del self._jobs[name]
            choices = [SimpleNamespace(token_ids=[0])] * getattr(params, "n", 1)
            yield SimpleNamespace(request_id=name, outputs=choices, finished=finished)
