"""Prints tuning records, and saves the best of them."""

from collections import Counter
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from lockstep._base.errors import OK
from lockstep._base.text import plain
from lockstep._engines.discovery import engines
from lockstep._output.folders import check_named_file, replacing_file
from lockstep._render import wording
from lockstep._schema.tuning_records import best_per_task, default_records_file, holds_records, read_records


def show_records(files: list[Path] | None, best_file: Path | None) -> int:
    tuned = (engine for engine in engines().values() if engine.tuning and not engine.tuning.database)
    defaults = [default_records_file(engine.family) for engine in tuned]
    files = files or [*filter(Path.exists, defaults)] or defaults
    records = [record for path in files for record in read_records(path)]
    best, trials = best_per_task(records), Counter((record.machine, record.task) for record in records)
    console = Console(highlight=False)
    for machine in dict.fromkeys(record.machine for record in best):
        numbers = (Column(title, justify="right", no_wrap=True) for title in ("trials", "best ms", "÷ untuned"))
        table = Table(Column("task", overflow="fold"), *numbers, box=None, header_style="dim")
        for record in (record for record in best if record.machine == machine):
            cells = (str(trials[machine, record.task]), wording.figure(record.ms), f"{record.relative:.2f}")
            table.add_row(plain(record.task), *cells)
        console.print(plain(machine, "bold"), table, sep="\n")
    console.print(f"{len(records)} trials, of which {sum(not record.relative for record in records)} failed")
    if best_file:
        check_named_file(best_file, holds_records, "file of tuning records")
        with replacing_file(best_file) as partial:
            partial.write_text("".join(f"{record.model_dump_json()}\n" for record in best), encoding="utf-8")
    return OK
