# From the repository's root: docker build -f deploy/Dockerfile -t samestep .
# Then build your own image on it, with your script in /workspace.
# To keep the torch that you have tuned, give --build-arg BASE=<your image>. It needs Python 3.11 or later.
ARG BASE=python:3.12-slim
FROM ${BASE}

# Triton and torch.compile need a compiler, and NCCL needs libibverbs for RDMA. A base that has its own keeps them.
RUN lacking=""; \
    command -v g++ >/dev/null || lacking="g++"; \
    /sbin/ldconfig -p | grep -q libibverbs.so.1 || lacking="$lacking libibverbs1 ibverbs-providers"; \
    if [ -n "$lacking" ]; then \
        apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $lacking \
        && rm -rf /var/lib/apt/lists/*; \
    fi

# Recent pytorch/pytorch images keep torch in the system's Python, which pip otherwise refuses to change (PEP 668).
ENV PIP_BREAK_SYSTEM_PACKAGES=1
COPY pyproject.toml README.md LICENSE /tmp/samestep/
COPY src /tmp/samestep/src
RUN python3 -m pip install --no-cache-dir '/tmp/samestep[kubernetes]' && rm -r /tmp/samestep

WORKDIR /workspace
COPY examples/train_gpt.py .
CMD ["samestep", "--help"]
