# From the root of the checkout:
#   docker build --file examples/Dockerfile --tag dynamo-graphtok:0.1.0 .
ARG DYNAMO_IMAGE=nvcr.io/nvidia/ai-dynamo/dynamo-frontend:1.6.1
FROM ${DYNAMO_IMAGE}

# The image has Dynamo, uv and a virtual environment. The kernels need only the host's driver.
COPY --chown=dynamo: pyproject.toml README.md /tmp/graphtok/
COPY --chown=dynamo: dynamo_graphtok /tmp/graphtok/dynamo_graphtok
COPY --chown=dynamo: graphs /tmp/graphtok/graphs
COPY --chown=dynamo: kernels /tmp/graphtok/kernels
COPY --chown=dynamo: load /tmp/graphtok/load
RUN uv pip install --no-cache "/tmp/graphtok[frontend]"

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT ["python3", "-m", "dynamo_graphtok.frontend"]
CMD []
