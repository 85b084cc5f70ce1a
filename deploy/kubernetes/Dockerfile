# From the repository's root: docker build -f deploy/kubernetes/Dockerfile -t rankguard-train .
FROM python:3.12-slim

# A layer of its own, since it is large. torch's wheel brings CUDA and NCCL; the driver comes from the node.
RUN pip install --no-cache-dir torch==2.13.0

COPY pyproject.toml README.md /src/
COPY rankguard /src/rankguard
RUN pip install --no-cache-dir "/src[torch]"

# torch looks the user's name up, and writes caches to the home folder.
RUN useradd --uid 1000 --create-home trainer
USER 1000
WORKDIR /app
COPY deploy/kubernetes/fail_lost_pods.py .

# Your code goes here.
COPY examples examples

ENTRYPOINT ["rankguard"]
CMD ["--help"]
