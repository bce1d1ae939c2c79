"""The report that commands deliver and Python functions return."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from tfspeed.atomic import replace_text
from tfspeed.messages import say
from tfspeed.plan import plan_file
from tfspeed.report import formats, page, terminal
from tfspeed.report.entries import Decision, Part, ReportData, plan_entries


@dataclass(frozen=True, repr=False)
class Report(ReportData):
    """Prints as text, renders in a notebook, and saves itself as JSON or as a page."""

    def adding(self, *parts: Part, decisions: Iterable[Decision] = ()) -> "Report":
        return replace(self, parts=(*self.parts, *parts), decisions=(*self.decisions, *decisions))

    def __repr__(self) -> str:
        return terminal.as_text(self)

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as a page if the name ends in .html, and otherwise as JSON."""
        (self.save_html if Path(path).suffix.lower() in formats.PAGE.suffixes else self.save_json)(path)

    def save_plan(self, path: str | os.PathLike[str]) -> None:
        """Write the pipelines' decisions as a plan, or add them to the plan that is there."""
        for record in self.pipelines:
            if not record.plan_entries and any(each.code == "out-of-time" for each in record.decisions):
                say(f"{path} lacks the {record.use} pipeline, whose search ran out of time; raise the budget")
        plan_file.add_pipelines(plan_entries(self.pipelines), path)

    def save_json(self, path: str | os.PathLike[str]) -> None:
        replace_text(path, json.dumps(self.to_dict(), indent=2) + "\n")

    def save_html(self, path: str | os.PathLike[str]) -> None:
        # A file's name may hold bytes that are not UTF-8.
        replace_text(path, page.document(self).encode(errors="replace").decode())
