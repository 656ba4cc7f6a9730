"""Puts the model, adapters and drafter that the settings name where a worker looks first.

MODEL_NAME=Qwen/Qwen3-8B python -m builder.download_model
"""

import sys

from prong.config.settings import Settings
from prong.engine.adapters.updates import check_adapters
from prong.engine.checkpoint.hub import fetch_tokenizer, fetch_weights
from prong.engine.config import EngineConfig
from prong.engine.errors import StartupError
from prong.engine.model_parts import find_parts
from prong.engine.text.tokenizer import Tokenizer


def download(asked: EngineConfig) -> None:
    # A model that the worker would refuse fails the build, before its weights download.
    found = find_parts(asked)
    config, model = found.config, found.model
    if found.adapters:
        check_adapters(found.adapters, model)
    Tokenizer(fetch_tokenizer(config), model.vocab_size, config.chat_template)
    files = fetch_weights(config)
    if found.drafter:
        found.drafter.weight_files()
    gigabytes = sum(file.stat().st_size for file in files) / 1e9
    print(f"{config.model}: {gigabytes:.1f} GB of weights in {files[0].parent}")


if __name__ == "__main__":
    try:
        download(Settings.read().engine_config(on_platform=True))
    except StartupError as error:
        sys.exit(f"Cannot download the model: {error}")
