"""A worker extension that makes vLLM run BF16 experts on Triton while NVFP4 ones keep their kernel.

No flag says that. vLLM's choice on Hopper is a FlashInfer kernel that has to download headers, and
it passes over a FlashInfer that lacks it.
"""

import flashinfer

vars(flashinfer).pop("cute_dsl_fused_moe_bf16", None)


class Extension:
    pass
