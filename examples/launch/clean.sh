#!/usr/bin/env bash
# Qwen3-235B-A22B on two Ascend machines. Check it with: eeplan check clean.sh --device a3
MODEL=/models/Qwen3-235B-A22B
SIZES='"prefill": {"dp_size": 2, "tp_size": 8}, "decode": {"dp_size": 8, "tp_size": 2}'

connector() {
  CONNECTOR="{\"kv_connector\": \"MooncakeConnectorV1\", \"kv_role\": \"$1\", \"kv_port\": $2,
              \"kv_connector_extra_config\": {$SIZES}}"
}

case "$1" in
  prefill)
    connector kv_producer 30000
    vllm serve "$MODEL" --host 192.0.2.1 --port 8000 -dp 2 -tp 8 --enable-expert-parallel \
      --max-num-batched-tokens 16384 --max-num-seqs 8 --enforce-eager \
      --kv-transfer-config "$CONNECTOR"
    ;;
  decode)
    connector kv_consumer 30100
    vllm serve "$MODEL" --host 192.0.2.2 --port 8000 -dp 8 -tp 2 --enable-expert-parallel \
      --max-num-batched-tokens 256 --max-num-seqs 64 \
      --compilation-config '{"cudagraph_capture_sizes": [8, 16, 32, 64]}' \
      --kv-transfer-config "$CONNECTOR"
    ;;
esac
