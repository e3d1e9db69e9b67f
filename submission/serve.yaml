# The launcher's defaults, in the format of `vllm serve --config`. Given arguments win,
# and a line is adjusted where the checkpoint, the GPUs or another argument rule it out.
served-model-name: glm-5.2-nvfp4
host: 0.0.0.0
tensor-parallel-size: 8
quantization: modelopt_fp4
kv-cache-dtype: fp8
max-model-len: 1000000
trust-remote-code: true
enable-chunked-prefill: true
max-num-batched-tokens: 8192
gpu-memory-utilization: 0.92
async-scheduling: true
enable-prefix-caching: true
reasoning-parser: glm45
tool-call-parser: glm47
enable-auto-tool-choice: true
# Used only when the checkpoint has the MTP layer. `draft_length` varies this number, up to 7.
speculative-config:
  method: mtp
  num_speculative_tokens: 3
