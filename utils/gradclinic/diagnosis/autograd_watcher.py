"""Watch one process's autograd, and put the record before each rule."""

from typing import Self

import torch

from gradclinic.diagnosis.findings import Finding, Place, Related


class AutogradWatcher:
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def findings(self, error: BaseException | None) -> list[Finding]:
        return []

    def blind_spots(self) -> list[str]:
        return []

    def made_at(self, thing: torch.nn.Module | torch.Tensor) -> Place | None:
        """The user's line that made a module or a parameter, if it was made while watching."""
        return None

    def cut_at(self, parameter: torch.Tensor) -> Related | None:
        """The line where the gradient to this parameter was cut, with a role that says how."""
        return None
