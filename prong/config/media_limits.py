"""LIMIT_MM_PER_PROMPT, in each form that vLLM takes."""

MediaLimits = dict[str, int]
