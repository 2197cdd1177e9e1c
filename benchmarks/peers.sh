#!/bin/sh
# Runs the images benchmark with LitData and SPDL, in an environment of their own.
set -eu
cd "$(dirname "$0")/.."
if [ ! -e .venv-peers/ready ]; then
    "${PYTHON:-python3}" -m venv .venv-peers
    # LitData needs torchvision, each version of which needs one version of torch.
    .venv-peers/bin/pip install --quiet --editable '.[build,s3]' torch==2.13.0 torchvision==0.28.0 \
        litdata==0.2.76 spdl==0.8.0 psutil scikit-learn webdataset
    touch .venv-peers/ready
fi
exec .venv-peers/bin/python -m benchmarks.images --peers "$@"
