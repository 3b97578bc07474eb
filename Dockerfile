# UNBUILT: no Docker engine was at hand. docs/serving.md has the commands.
ARG TRITON_VERSION=26.07
FROM nvcr.io/nvidia/tritonserver:${TRITON_VERSION}-py3

# The fonts are for PDFs that do not embed theirs. Kernels are compiled at load, with gcc and Python's headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends fonts-liberation fonts-noto-cjk gcc libpython3-dev \
    && rm -r /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /tmp/despina/
COPY src /tmp/despina/src
# The versions are the tested ones, and PyPI's torch is the build for CUDA.
# Only NumPy follows the image, whose Python backend was built for one major version of it.
RUN numpy=$(python3 -c 'import numpy; print(numpy.__version__.split(".")[0])') \
    && sed --in-place "s/^numpy==.*/numpy==${numpy}.*/" /tmp/despina/constraints.txt \
    && pip install --no-cache-dir --constraint /tmp/despina/constraints.txt \
        "/tmp/despina[audio,dynamo,heic,kv-events,mistral,nixl,openai,pdf,video]" \
    && pip install --no-cache-dir --constraint /tmp/despina/constraints.txt --no-deps ai-dynamo \
    && rm -r /tmp/despina \
    && despina install-backend \
    && despina install-backend --name vllm

# With OpenAI's vocabulary, the gateway can read the token ids that LangChain sends to be embedded.
ENV TIKTOKEN_CACHE_DIR=/opt/tiktoken
RUN python3 -c 'import tiktoken; tiktoken.get_encoding("cl100k_base")'

# Triton's HTTP, gRPC and metrics, and OpenAI's API.
EXPOSE 8000 8001 8002 9000
CMD ["despina", "serve", "--model-repository=/models", "--host=0.0.0.0", "--openai-port=9000"]
