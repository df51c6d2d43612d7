"""Rules for Fourier transforms and their windows."""

from lockstep._fuzz.draft import Draft, rule


@rule("BlackmanWindow HammingWindow HannWindow", has_operand=False)
def _window(node: Draft) -> None:
    node.set("size", node.integer(2, 17))


@rule("DFT", has_operand=False)
def _fourier(node: Draft) -> None:
    shape = [node.pick(1, 2), *(node.integer(2, 9) for _ in range(node.pick(1, 1, 2)))]
    is_one_sided = node.get("onesided")
    node.set("inverse", int(node.get("inverse") and not is_one_sided))
    node.operand("input", [*shape, 1 if is_one_sided else node.pick(1, 2)], "plain")
    node.set("axis", node.integer(1, len(shape) - 1))
    node.maybe("dft_length", node.integer(2, 9), share=0.3)


@rule("STFT", has_operand=False)
def _short_time_fourier(node: Draft) -> None:
    length = node.pick(4, 5, 8)
    node.operand("signal", [node.pick(1, 2), node.integer(length, 24), 1], "plain")
    node.set("frame_step", node.integer(1, 4))
    if node.chance(0.6):
        node.operand("window", [length], "fractions", is_weight=True)
    node.set("frame_length", length)
