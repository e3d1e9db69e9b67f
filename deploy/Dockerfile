# From the repository's root: docker build -f deploy/Dockerfile -t glmpatch .
# The devel image, because FlashInfer and DeepGEMM compile kernels when a server starts.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# The base image's release fixes these packages' versions, and its archive keeps only the latest.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3.12-dev python3.12-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3.12 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1

# The large layer comes first, so that a change to glmpatch does not fetch it again.
WORKDIR /opt/glmpatch
COPY pyproject.toml ./
RUN pip install uv==0.13.15 \
    && uv pip install --python /opt/venv --requirements pyproject.toml --extra plots \
    && VLLM_TARGET_DEVICE=cpu vllm download-kernels

COPY LICENSE setup.py ./
COPY glmpatch glmpatch
COPY kernels kernels
COPY submission submission
RUN uv pip install --python /opt/venv --no-deps . \
    && install -d -o 1000 -g 1000 /cache

# The plan and the compile caches all lie below HOME. Mount a volume there to keep them.
ENV HOME=/cache CUTE_DSL_CACHE_DIR=/cache/cute PORT=8000 PYTHONUNBUFFERED=1
WORKDIR /cache
USER 1000:1000
# An image that cannot compile our kernels would serve stock vLLM, so it must not build.
RUN HOME=/tmp/rehearsal CUTE_DSL_CACHE_DIR=/tmp/rehearsal glmpatch rehearse --sample 2 \
    && rm -rf /tmp/rehearsal

EXPOSE 8000
HEALTHCHECK --start-period=90m --timeout=20s CMD ["glmpatch", "ready"]
ENTRYPOINT ["glmpatch"]
CMD ["serve"]
