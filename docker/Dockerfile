# vLLM with KServe and serve_clef.py added. run_all.sh builds this; its --dry-run prints the commands.
ARG BASE_IMAGE=vllm/vllm-openai-rocm:v0.22.1
FROM ${BASE_IMAGE}

# uv is how the image installed vLLM. Neither package depends on torch, so the image keeps its own build of it.
RUN uv pip install --system --no-cache kserve==0.21.0 transformers==5.12.1

COPY . /opt/clef/
# Inside a container, 0.0.0.0 is its own network. `docker run --publish` decides who can reach that.
ENTRYPOINT ["python3", "/opt/clef/serve_clef.py", "--host", "0.0.0.0"]
