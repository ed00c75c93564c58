"""Watch a program, and name the line to change.

Watchers record what torch does (`autograd_watcher` in one process, `parallel` across several),
rules turn the records into `findings`, `merging` keeps one finding for each cause, and `report`
shows them. `session` ties these together.
"""

from typing import TYPE_CHECKING

from gradclinic.diagnosis.magic import register_magic

if TYPE_CHECKING:
    from gradclinic.diagnosis.session import Diagnosis

__all__ = ["diagnose"]


def diagnose(*, show: bool = True) -> "Diagnosis":
    """Watch the code in a `with` block, and report what is wrong with its use of autograd.

        with diagnose() as diagnosis:
            train()

    Afterwards `diagnosis.findings` lists the findings, the most important first, and
    `diagnosis.blind_spots` what could not be seen. The block's own error is raised as usual.
    With `show=False` no report is shown.
    """
    from gradclinic.diagnosis.session import Diagnosis

    return Diagnosis(show=show)


register_magic()
