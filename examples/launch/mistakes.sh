#!/usr/bin/env bash
# Qwen3-30B-A3B on one machine, with four mistakes. Find them with: eeplan check mistakes.sh
MODEL=Qwen/Qwen3-30B-A3B

VLLM_PP_LAYER_PARTITION=24,22 vllm serve $MODEL --port 8100 -tp 2 -pp 2 --block-size 64 \
  --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}' &

vllm serve $MODEL --port 8200 -tp 2 -dp 3 --block-size 16 \
  --enable-expert-parallel --enable-eplb \
  --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}' &

wait
