"""GPU kernels for GLM-5.2 NVFP4. Nothing here imports vLLM or glmpatch."""
