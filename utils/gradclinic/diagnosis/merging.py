"""One cause gives one finding, however many steps, ranks or watchers saw it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from gradclinic.diagnosis.findings import Finding


@dataclass
class Result:
    findings: list[Finding] = field(default_factory=list)
    blind_spots: list[str] = field(default_factory=list)
    ranks: tuple[int, ...] = ()
    """Those that it speaks for, where one rank shows it for them all."""


def merge(results: Iterable[Result]) -> Result:
    """The cause of the error comes first. Otherwise the given order is kept."""
    results = list(results)
    findings = [finding for result in results for finding in result.findings]
    kept: list[Finding] = []
    for finding in sorted(findings, key=lambda finding: not finding.explains_error):
        twin = next((i for i, other in enumerate(kept) if _same_cause(other, finding)), None)
        if twin is None:
            kept.append(finding)
        elif kept[twin].kind == finding.kind:
            shown = {kept[twin].place, *(related.place for related in kept[twin].related)}
            further = tuple(related for related in finding.related if related.place not in shown)
            kept[twin] = replace(kept[twin], related=kept[twin].related + further)
    spots = dict.fromkeys(spot for result in results for spot in result.blind_spots)
    return Result(kept, list(spots))


def _same_cause(first: Finding, second: Finding) -> bool:
    # One line can hold two faults, but two watchers that blame one line, or explain one error,
    # describe the same.
    across_watchers = _is_parallel(first) != _is_parallel(second)
    if across_watchers and first.explains_error and second.explains_error:
        return True
    return first.place == second.place and (first.kind == second.kind or across_watchers)


def _is_parallel(finding: Finding) -> bool:
    return finding.kind.startswith(("ddp-", "ranks-", "dataparallel-", "loader-"))
