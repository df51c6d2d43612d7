"""Prints what `bisect` has found."""

from rich.console import Console

from lockstep._base.text import plain
from lockstep._engines.discovery import family_of
from lockstep._render import ratios, wording
from lockstep._schema.bisection import Bisection
from lockstep._schema.differences import changes_text


def show_bisection(found: Bisection, console: Console) -> None:
    for step in found.steps:
        title = f"{step.new} against {step.old}{', stock' if step.stock else ''}"
        speed = f", {ratios.speed(step.speed)}" if step.speed else ""
        speed += f", {ratios.amount(step.cost)} as much" if step.cost else ""
        console.print(plain(f"{title}: {step.verdict}{speed}", "red" if step.verdict == "changed" else ""))
    lines = [f"Stepped over {version}: {reason}" for version, reason in found.skipped.items()]
    if found.first_changed:
        others = changes_text(found.changed_packages) or "none"
        lines.append(f"Other packages that changed since {found.last_unchanged}: {others}")
    if any(step.stock for step in found.steps):
        stock = {
            True: "changes too, so the cause lies in the engine or its dependencies",
            False: "does not change, so the cause lies in what Lockstep's configuration uses",
            None: f"gave no answer: {found.steps[-1].reason}",
        }
        lines.append(f"{family_of(found.engine)}:stock {stock[found.stock_changes]}")
    console.print(plain(f"\n{found.summary}", "bold"))
    lines += [f"warning: {one.text}" for one in found.diagnostics if one.severity == "warning"]
    for line in lines:
        console.print(plain(line))
    if found.layers_command:
        command = wording.shell_line(found.layers_command)
        console.print(plain(f"{wording.TO_FIND_LAYERS}\n    {command}"), soft_wrap=True)
