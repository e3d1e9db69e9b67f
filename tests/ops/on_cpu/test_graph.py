"""The sizes of the graphs for steps with a prompt, in vLLM's own config."""

import pytest

from support.vllm_layers import rank

BUDGET = {"max_num_seqs": 4, "max_num_batched_tokens": 8192, "max_model_len": 8192}
LONG = {"max_position_embeddings": 8192}


@pytest.mark.parametrize(
    ("major", "named", "largest"), [(9, None, 1024), (9, [16, 4096], 4096), (10, None, 8192)]
)
def test_only_hoppers_default_sizes_grow(tmp_path, major, named, largest):
    graphs = {"custom_ops": ["none"], "prefill_cudagraph_capture_token_sizes": named}
    with rank(tmp_path, major=major, model=LONG, compilation_config=graphs, **BUDGET) as r:
        sizes = r.config.compilation_config.prefill_cudagraph_capture_token_sizes
    assert max(sizes) == largest
    assert named in (None, sizes)
