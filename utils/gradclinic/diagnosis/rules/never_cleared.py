"""Every update uses the sum of all the gradients so far."""

from collections import defaultdict
from collections.abc import Iterable

from gradclinic.diagnosis.findings import Finding
from gradclinic.diagnosis.recording.graphs import Backward, Walk
from gradclinic.diagnosis.recording.leaves import Leaf
from gradclinic.diagnosis.recording.sites import Site
from gradclinic.diagnosis.rule import Rule, names, related

_STALE_UPDATES = 2


class NeverCleared(Rule):
    rank = 42

    def on_backward(self, backward: Backward, walk: Walk) -> None:
        if self.record.leaves.stale and backward.site.count <= 4:
            self.record.name_leaves()

    def findings(self) -> Iterable[Finding]:
        groups: dict[Site | None, list[Leaf]] = defaultdict(list)
        for leaf in list(self.record.leaves.stale):
            if leaf.stale_updates >= _STALE_UPDATES and not leaf.was_cleared:
                groups[leaf.accumulated_at].append(leaf)
        for site, leaves in groups.items():
            if site is None or site.place is None:
                continue
            clearing = "`optimizer.zero_grad()`" if leaves[0].is_held else "`x.grad = None`"
            yield Finding(
                "gradients-never-cleared",
                site.place,
                f"The gradient of {names(leaves)} is never cleared between updates.",
                "Backward adds to `.grad`. Each update then follows the sum of all the gradients "
                "so far, and overshoots.",
                f"Clear it once for each update, before this line: {clearing}.",
                "A smaller learning rate hides the overshoot for a while, but the sum goes on.",
                "09_silent_bugs",
                related((leaves[0].updated_at, "used the gradient for an update")),
            )
