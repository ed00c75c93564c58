"""The installed torch is the oracle: what it really says must find the right entry."""

import sys
import traceback
import warnings

import pytest
import torch

from explain.provoking import PROGRAMS, UNRELATED, Printed
from gradclinic.messages.catalogue import entries
from gradclinic.messages.triage import triage

ENTRIES = {entry.id: entry for entry in entries()}
NEED_FORK = {"worker-died", "worker-killed"}


def output_of(program, capfd):
    """The warnings and the traceback, as a terminal would show them."""
    error = ""
    # Torch gives some warnings only once in a process, and another test may have had them.
    was_warning_always = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            program()
        except Printed as printed:
            error = str(printed)
        except Exception:
            error = traceback.format_exc()
        finally:
            torch.set_warn_always(was_warning_always)
    warned = [warnings.formatwarning(w.message, w.category, w.filename, w.lineno) for w in caught]
    return capfd.readouterr().err + "".join(warned), error


def test_every_entry_has_a_program_that_provokes_it():
    assert PROGRAMS.keys() == ENTRIES.keys()


@pytest.mark.parametrize(
    ("id", "program"),
    [
        pytest.param(id, program, id=f"{id}-{number}")
        for id, programs in PROGRAMS.items()
        for number, program in enumerate(programs)
    ],
)
def test_a_real_message_finds_its_entry(id, program, capfd):
    if id in NEED_FORK and sys.platform != "linux":
        pytest.skip("its worker must be forked")
    warned, error = output_of(program, capfd)
    if ENTRIES[id].kind == "warning":
        assert ENTRIES[id] in triage(warned).explained, warned
    elif ENTRIES[id].kind == "wrapper":
        [line] = [line for line in error.splitlines() if "Error: Caught" in line]
        assert triage(line).explained == [ENTRIES[id]]
    else:
        result = triage(warned + error)
        assert (result.explained, result.unknown) == ([ENTRIES[id]], ""), warned + error


@pytest.mark.parametrize("name", UNRELATED)
def test_a_real_error_on_another_subject_is_unknown(name, capfd):
    _, error = output_of(UNRELATED[name], capfd)
    result = triage(error)
    assert (result.explained, result.candidates) == ([], [])
    assert result.unknown and result.unknown in error
