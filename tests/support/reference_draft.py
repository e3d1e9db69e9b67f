"""The MTP layer for the reference model, which transformers lacks. It drafts as vLLM does."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from glmpatch.checkpoint import files, reference, schema


def build_draft(folder: Path, model: Any) -> Any:
    """The MTP layer of the checkpoint that `model` was built from, in FP32 on its device."""
    config, number = copy.deepcopy(model.config), model.config.num_hidden_layers
    config.indexer_types = [*config.indexer_types, "full"]
    config.mlp_layer_types = [*config.mlp_layer_types, "sparse"]
    hidden, norm = config.hidden_size, model.model.norm
    with torch.device("meta"):
        draft = type(model.model.layers[0])(config, number)
        draft.eh_proj = torch.nn.Linear(2 * hidden, hidden, bias=False)
    draft.enorm, draft.hnorm = copy.deepcopy(norm), copy.deepcopy(norm)
    draft.shared_head = torch.nn.ModuleDict({"norm": copy.deepcopy(norm)})
    tensors = schema.layer_tensors(files.read_json(folder / files.CONFIG), number)
    weights = reference.dequantised_weights(folder, tensors, str(model.device))
    prefix = f"model.layers.{number}."
    draft.load_state_dict({n.removeprefix(prefix): w for n, w in weights.items()}, assign=True)
    reference.follow_config_epsilon(draft, config)
    return draft.eval()


@torch.no_grad()
def accepted_drafts(model: Any, draft: Any, token_ids: Sequence[int], length: int) -> torch.Tensor:
    """Bool [tokens - length - 1, length]: which of the drafts after token i + 1 are accepted.

    A draft is right if it is the model's likeliest token there. The text goes on as given.
    """
    tokens = torch.tensor([list(token_ids)], device=model.device)
    rows = len(token_ids) - length - 1
    hidden = model.model(tokens, use_cache=False).last_hidden_state
    likeliest, hidden = model.lm_head(hidden).argmax(-1), hidden[:, :rows]
    positions = torch.arange(rows, device=model.device)[None]
    causal = hidden.new_full((1, 1, rows, rows), torch.finfo(hidden.dtype).min).triu(1)
    # Later drafts reuse the first one's selection, so they attend only to what it could see.
    beside_first = torch.nn.functional.pad(causal.repeat(1, 1, 2, 1), (0, rows), value=-torch.inf)
    sharing = copy.deepcopy(draft, {id(weight): weight for weight in draft.parameters()})
    sharing.self_attn.indexer = None

    def run(layer: Any, inputs: torch.Tensor, at: torch.Tensor, **more: torch.Tensor) -> Any:
        return layer(inputs, position_embeddings=model.model.rotary_emb(inputs, at), **more)

    right = []
    for step in range(length):
        given = slice(step + 1, step + 1 + rows)
        embedded = model.model.embed_tokens(tokens[:, given])
        inputs = draft.eh_proj(torch.cat([draft.enorm(embedded), draft.hnorm(hidden)], -1))
        if step == 0:
            first = inputs
            hidden, selected = run(draft, first, positions, attention_mask=causal)
        else:
            hidden, _ = run(
                sharing,
                torch.cat([first, inputs], 1),
                torch.cat([positions, positions + step], 1),
                attention_mask=beside_first,
                prev_topk_indices=selected.repeat(1, 2, 1),
            )
        hidden = draft.shared_head.norm(hidden[:, -rows:])
        right.append(model.lm_head(hidden).argmax(-1) == likeliest[:, given])
    return torch.cat(right).T.cummin(1).values.cpu()
