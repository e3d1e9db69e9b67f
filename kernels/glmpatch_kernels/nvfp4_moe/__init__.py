"""The NVFP4 mixture-of-experts block, W4A16, on experts in the order of trtllm-gen."""
