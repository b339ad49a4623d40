#!/usr/bin/env bash
# Installs this checkout on every host of an existing Cloud TPU slice, and trains. After a preemption, create the
# slice again and repeat the command. The hosts need Python 3.11 or newer; name it with REMOTE_PYTHON.
#   tools/cluster/tpu.sh NAME ZONE --config swt_dd_3s --workdir gs://BUCKET/3s --config.data.dir=gs://BUCKET/nthu
set -euo pipefail

if (($# < 3)); then
    echo "usage: $0 NAME ZONE TRAIN_ARGUMENTS..." >&2
    exit 2
fi
name=$1 zone=$2
shift 2

staging=$(mktemp -d)
trap 'rm -r "$staging"' EXIT
git -C "$(dirname "$0")/../.." archive --output "$staging/swin_flax.tar" HEAD
gcloud compute tpus tpu-vm scp "$staging/swin_flax.tar" "$name:" --zone "$zone" --worker all

# %q keeps each argument one word in the remote shell.
gcloud compute tpus tpu-vm ssh "$name" --zone "$zone" --worker all --command "set -e
source=\$(mktemp -d) && tar -xf swin_flax.tar -C \"\$source\"
$(printf %q "${REMOTE_PYTHON:-python3.11}") -m venv swin_flax_env
swin_flax_env/bin/pip install --quiet --constraint \"\$source/requirements.lock\" \"\${source}[tpu,gcs]\"
swin_flax_env/bin/python -m swin_flax.train --distributed tpu $(printf '%q ' "$@")"
