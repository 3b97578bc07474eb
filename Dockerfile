# UNBUILT: no Docker engine was at hand. docs/serving.md has the commands.
ARG TRITON_VERSION=25.08
FROM nvcr.io/nvidia/tritonserver:${TRITON_VERSION}-py3

# For PDFs that do not embed their fonts.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends fonts-liberation fonts-noto-cjk \
    && rm -r /var/lib/apt/lists/*

COPY pyproject.toml README.md /tmp/despina/
COPY src /tmp/despina/src
# NumPy keeps its major version: the image's Python backend was built for it.
RUN numpy=$(python3 -c 'import numpy; print(numpy.__version__.split(".")[0])') \
    && pip install --no-cache-dir "/tmp/despina[audio,heic,mistral,pdf,video]" "numpy==${numpy}.*" \
    && rm -r /tmp/despina \
    && despina install-backend \
    && despina install-backend --name vllm

CMD ["tritonserver", "--model-repository=/models"]
