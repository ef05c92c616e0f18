# For GPU hosts and heads alike. PyTorch's wheels bring the CUDA libraries, NCCL and Triton.
# CUDA 13 needs NVIDIA's driver 580 or later on the host.
FROM nvidia/cuda:13.0.1-base-ubuntu24.04

# Triton needs a C compiler at run time; Ray's launcher needs ssh and rsync, and KubeRay wget.
# Without the verbs libraries, NCCL would use TCP between hosts that have InfiniBand or RoCE.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates g++ openssh-client python3-dev python3-venv rsync wget \
        ibverbs-providers libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && echo 'PATH=/opt/venv/bin:$PATH' > /etc/profile.d/lockstep.sh
ENV PATH=/opt/venv/bin:$PATH

# For AWS's EFA: --build-arg EFA_VERSION=latest, or a version of its installer.
ARG EFA_VERSION=
RUN if [ -n "$EFA_VERSION" ]; then \
        cd /tmp \
        && wget -q "https://efa-installer.amazonaws.com/aws-efa-installer-$EFA_VERSION.tar.gz" \
        && tar -xf aws-efa-installer-*.tar.gz \
        && cd aws-efa-installer \
        && apt-get update \
        && ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify \
        && rm -rf /tmp/aws-efa-installer* /var/lib/apt/lists/*; \
    fi

WORKDIR /opt/lockstep
COPY . .
RUN pip install --no-cache-dir --constraint requirements.txt . && rm -rf build
