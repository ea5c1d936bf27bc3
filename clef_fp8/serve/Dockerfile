# vLLM with KServe and the server added. run_all.sh builds this from a folder that holds clef_fp8/ and serve_clef.py.
ARG BASE_IMAGE=vllm/vllm-openai-rocm:v0.22.1
FROM ${BASE_IMAGE}

# pip, because some images have no uv. It runs as the image's own user, who need not be root.
# vLLM's requirements are the constraints (which take no extras): left free, KServe moves the grpcio that vLLM pins.
# KServe imports kubernetes, whose later versions would replace the pydantic that vLLM was built with.
# An older transformers than 5.12.1 is raised to that and no further, as an old vLLM may not know a newer one.
RUN python3 -c 'import importlib.metadata as m; print(*m.requires("vllm"), sep="\n")' >/tmp/vllm.txt \
    && sed 's/\[[^]]*\]//' /tmp/vllm.txt >/tmp/constraints.txt \
    && found=$(python3 -c 'import importlib.metadata as m; print(m.version("transformers"))') \
    && wanted=$(printf '%s\n' 5.12.1 "$found" | sort -V | tail -n 1) \
    && python3 -m pip install --no-cache-dir --constraint /tmp/constraints.txt \
        kserve==0.21.0 kubernetes==35.0.0 "transformers==$wanted"

COPY serve_clef.py /opt/clef/
COPY clef_fp8 /opt/clef/clef_fp8
ENV PYTHONPATH=/opt/clef${PYTHONPATH:+:$PYTHONPATH}
# Inside a container, 0.0.0.0 is its own network. `docker run --publish` decides who can reach that.
ENTRYPOINT ["python3", "/opt/clef/serve_clef.py", "--host", "0.0.0.0"]
