#!/usr/bin/env bash
# Installs the programs that load exported folders into an environment of their own.
# The tests look for it in .clients, or where ONNX_OPS_CLIENTS says.
set -euo pipefail
folder="${1:?usage: $0 FOLDER}"

python3 -m venv "$folder"
"$folder/bin/pip" install optimum-onnx==0.1.0 optimum==2.1.0 transformers==4.57.6 sentence-transformers==5.7.0 \
    diffusers==0.39.0 fastembed==0.10.0 onnxruntime onnxruntime-genai==0.18.0
npm install --prefix "$folder" --ignore-scripts @huggingface/transformers@4.3
