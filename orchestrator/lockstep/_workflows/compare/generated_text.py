"""Compares two generations whose text differs. Later steps then read other tokens, so their logits cannot be."""

from lockstep._base.diagnostics import Diagnostic, Finding, Undecided
from lockstep._schema.report import Case, Result


def went_on_differently(old: Case, new: Case, was: Result, now: Result) -> bool:
    """Says whether two results had the same prompts, and yet were fed other tokens after them."""
    if not (was.generation and now.generation) or was.inputs_sha256 == now.inputs_sha256 or old.inputs != new.inputs:
        return False
    prompts = was.generation.prompt_sha256, now.generation.prompt_sha256
    # Earlier reports have no hash of the prompts.
    return prompts[0] == prompts[1] if all(prompts) else old.seed == new.seed


def text_change(was: Result, now: Result, *, is_reference: bool) -> Diagnostic:
    """`is_reference` says whether this backend chose the tokens in both runs."""
    before, after = was.generation, now.generation
    assert before and after
    pairs = enumerate(zip(before.tokens, after.tokens, strict=False))
    step = next((step for step, (old, new) in pairs if old != new), None)
    ties = {*before.tied_steps, *after.tied_steps}
    knows_prompts = before.prompt_sha256 and after.prompt_sha256
    if step is None and not is_reference:
        reason = "it was fed the reference's text, which changed"
    elif not step and not knows_prompts:
        reason = "one of them does not record whether the prompt was the same"
    elif step in ties or (step is None and ties):
        reason = "the text parts where two tokens tie"
    elif step is None:
        return Finding.OUTPUT_CHANGED.of(output="logits", difference="the text of a later row of the batch changed")
    else:
        difference = f"the text changed from new token {step + 1} on: it was {before.text!r}, and is {after.text!r}"
        return Finding.OUTPUT_CHANGED.of(output="logits", difference=difference)
    return Undecided.OUTPUT_UNKNOWN.of(output="logits", reason=reason)
