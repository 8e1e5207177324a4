"""The trial of whether a Hugging Face model keeps the documents of a packed row apart."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers.modeling_utils import unwrap_model

_LENGTH = 5  # Of each document.


def check_kept_apart(model: Any, pack: Callable[[list[dict[str, list[int]]]], Any]) -> None:
    """Raise unless a packed document gets the logits that it gets alone, and nothing from its neighbour."""
    if not isinstance(model, torch.nn.Module) or next(model.parameters()).is_meta:
        raise ValueError("packed=True needs the loaded model, to see that it keeps documents apart.")
    model = _unwrapped(model)
    name = type(model).__name__
    if model.config.is_encoder_decoder or model.get_output_embeddings() is None:
        raise ValueError(f"{name} is no causal language model. Pass packed=False.")
    embedding, vocabulary = model.get_input_embeddings(), model.config.get_text_config().vocab_size
    ids = [(vocabulary // 3 + step) % vocabulary for step in range(2 * _LENGTH)]  # Specials lie at the ends.
    embedded = []

    def watch(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    def logits(*documents: list[int]) -> torch.Tensor:
        batch = pack([{"input_ids": document} for document in documents]).to(embedding.weight.device)
        del batch["labels"]
        return model(**batch)[0][0, -_LENGTH:].float()

    with _on_trial(model), embedding.register_forward_hook(watch):
        try:
            packed, alone = logits(ids[:_LENGTH], ids[_LENGTH:]), logits(ids[_LENGTH:])
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} cannot take a packed row ({error}). Pass packed=False.") from error
        (gradient,) = torch.autograd.grad(packed.logsumexp(-1).sum(), embedded[0])
    # Rounding can hide a small leak in the logits, but the gradient is exactly 0 where there is none.
    rounding = max(0.01, 2 * torch.finfo(embedded[0].dtype).eps ** 0.5)
    if (gradient[0, :_LENGTH].abs() > 0).any() or (packed - alone).norm() > rounding * alone.norm():
        raise ValueError(
            f"In {name} a packed document depends on the one before it, as with recurrent or convolutional "
            "layers, or attention that ignores position_ids. Pass packed=False."
        )


def longest_row(model: Any) -> float:
    """Return the tokens beyond which a place in the row counts, as in Llama 4. No short trial shows that."""
    config = _unwrapped(model).config.get_text_config()
    tuned = config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else math.inf
    return min(tuned, getattr(config, "attention_chunk_size", None) or math.inf)


def _unwrapped(model: Any) -> Any:
    """Return the model inside `torch.compile` and the wrappers for several processes."""
    return unwrap_model(getattr(model, "_orig_mod", model))


@contextlib.contextmanager
def _on_trial(model: Any) -> Iterator[None]:
    """Use eager attention, which runs on any device, and no dropout. Then put everything back."""
    modes = [(module, module.training) for module in model.modules()]
    configs: list[Any] = [getattr(module, "config", None) for module, _ in modes]
    kinds = [(one, one._attn_implementation) for one in configs if hasattr(one, "_attn_implementation")]
    try:
        for module, _ in modes:
            module.training = False
        for config, _ in kinds:
            config._attn_implementation_internal = "eager"
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
        for config, kind in kinds:
            config._attn_implementation_internal = kind
