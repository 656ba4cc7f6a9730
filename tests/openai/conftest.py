import openai
import pytest
from transformers import AutoTokenizer

from prong import LLM
from tests.openai.gateway import Gateway
from tests.support.models import write_tiny_model
from tests.support.processors import LISTED
from tests.support.worker import Server, Worker

# Calls and reasoning as Qwen writes them.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if enable_thinking is true %}<think>\n"
    "{% elif enable_thinking is false %}<think></think>{% endif %}"
)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model, chat_template=TEMPLATE)


@pytest.fixture(scope="session")
def native(model):
    options = {"chat_template": TEMPLATE, "logits_processors": LISTED}
    with LLM(model, device="cpu", kv_cache_tokens=4096, **options) as llm:
        yield llm


@pytest.fixture(scope="session")
def processes(model):
    """Started together, since each takes seconds to load."""
    settings = {
        "MODEL_NAME": model,
        "OPENAI_SERVED_MODEL_NAME_OVERRIDE": "Org/Tiny",
        "CUSTOM_CHAT_TEMPLATE": TEMPLATE,
        "LOGITS_PROCESSORS": LISTED,
        "DEVICE": "cpu",
        "KV_CACHE_TOKENS": 8192,
        "OMP_NUM_THREADS": 1,
    }
    with (
        Server(API_KEY="sesame", **settings) as server,
        Worker(OUTPUT_FORMAT="worker-vllm", **settings) as worker,
        Gateway(worker) as gateway,
    ):
        yield server.ready(), worker, gateway


@pytest.fixture
def server(processes):
    return processes[0]


@pytest.fixture
def worker(processes):
    return processes[1]


@pytest.fixture(scope="session", params=["http", "queue"])
def client(request, processes):
    server, _, gateway = processes
    url = server.url if request.param == "http" else gateway.url
    with openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", max_retries=0) as client:
        yield client


@pytest.fixture
def saying(tokenizer):
    """The extra fields that make the model say a text, and then its EOS."""

    def fields(text):
        token_ids = [*tokenizer.encode(text), tokenizer.eos_token_id]
        return {"logits_processors": [{"name": "Say", "kwargs": {"token_ids": token_ids}}]}

    return fields
