"""Storage of study results: as JSON in experiments/results/, and as tables in docs/results.md."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hgr_lightning.utils.files import create_lock, read_json, write_json, write_text

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs" / "results.md"


def update_json(path: Path, keys: Sequence[str], result: Any) -> dict[str, Any]:
    """Store `result` under the nested `keys` of a JSON file that concurrent processes share. Return the whole file."""
    with create_lock(path.with_suffix(".lock")):
        records = inner = read_json(path) if path.exists() else {}
        for key in keys[:-1]:
            inner = inner.setdefault(key, {})
        inner[keys[-1]] = result
        write_json(path, records)
    return records


def record_result(study: str, keys: Sequence[str], result: dict[str, Any]) -> dict[str, Any]:
    return update_json(RESULTS / f"{study}.json", keys, result)


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def update_page(name: str, table: str) -> None:
    """Replace the text between <!-- name --> and <!-- /name --> with `table`."""
    between = re.compile(f"(?<=<!-- {name} -->\n).*(?=<!-- /{name} -->)", re.DOTALL)
    write_text(PAGE, between.sub(lambda _: table, PAGE.read_text(encoding="utf-8")))
