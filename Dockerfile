# For GPU hosts and heads alike. PyTorch's wheels bring the CUDA libraries, NCCL and Triton.
FROM nvidia/cuda:13.0.1-base-ubuntu24.04

# Triton needs a C compiler at run time; Ray's launcher needs ssh and rsync, and KubeRay wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates g++ openssh-client python3-dev python3-venv rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && echo 'PATH=/opt/venv/bin:$PATH' > /etc/profile.d/lockstep.sh
ENV PATH=/opt/venv/bin:$PATH

WORKDIR /opt/lockstep
COPY . .
RUN pip install --no-cache-dir --constraint requirements.txt . && rm -rf build
