# torch's wheels bring CUDA, and the host brings the driver.
FROM python:3.12-slim-bookworm

# Triton builds its launchers at run time, with gcc and this image's Python headers.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /app
COPY builder/requirements.txt builder/
RUN python -m pip install --no-cache-dir --no-deps -r builder/requirements.txt && python -m pip check
# pip has compiled what it installed, but the base image strips the standard library's bytecode.
RUN python -m compileall -q -j0 -x '/(site-packages|tests?|lib2to3)/' /usr/local/lib/python3.12

COPY . .
RUN python -m compileall -q prong engine kernels

# Optional: a model to bake in. Empty means unset, here and to the worker.
ARG MODEL_NAME="" MODEL_REVISION="" TOKENIZER_NAME="" TOKENIZER_REVISION=""
ENV MODEL_NAME=$MODEL_NAME MODEL_REVISION=$MODEL_REVISION \
    TOKENIZER_NAME=$TOKENIZER_NAME TOKENIZER_REVISION=$TOKENIZER_REVISION
RUN --mount=type=secret,id=HF_TOKEN \
    if [ -n "$MODEL_NAME" ]; then HF_TOKEN_PATH=/run/secrets/HF_TOKEN python -m builder.download_model; fi

ENV TRITON_CACHE_DIR=/opt/triton-cache
RUN TRITON_STORE_BINARY_ONLY=1 python -m builder.precompile ${MODEL_NAME:+"$MODEL_NAME"}

# For `serve`: nothing outside a container can reach its loopback.
ENV HOST=0.0.0.0
# The container runtime refuses, by name, a host whose driver is too old for torch's CUDA.
ENV NVIDIA_REQUIRE_CUDA="cuda>=13.0"
ENV PYTHONUNBUFFERED=1 NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["python", "handler.py"]
