"""LORA_MODULES, in each form that vLLM takes."""

LoraModules = dict[str, str]
