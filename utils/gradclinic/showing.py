"""Messages for the learner: a card in a notebook, plain text anywhere else."""

import html
import re
import sys
import textwrap
from functools import partial
from typing import TypeVar

from gradclinic.pictures.picture import Picture

# Mid-tones, and a see-through ground under the theme's own text colour, suit light and dark alike.
PASS, NOTE, ERROR = "#2e9e63", "#3b82d6", "#d9484f"

Error = TypeVar("Error", bound=BaseException)


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def show(text: str, markup: str) -> None:
    if in_notebook():
        from IPython.display import display

        display({"text/plain": text, "text/html": markup}, raw=True)
    else:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding))


def show_picture(picture: Picture) -> None:
    if in_notebook():
        from IPython.display import display

        display(picture)


def show_card(colour: str, title: str, *paragraphs: str, verbatim: str = "") -> None:
    """Show a titled card. In `paragraphs`, backticks mark code; `verbatim` is shown as it is."""
    body = "".join(f'<div style="margin-top:.3em">{inline(text)}</div>' for text in paragraphs)
    if verbatim:
        style = "margin:.3em 0 0;padding:0;white-space:pre-wrap;word-break:normal;background:none"
        body += f'<pre style="{style}">{html.escape(verbatim)}</pre>'
    frame = f"border-left:4px solid {colour};background:{colour}1f;padding:.5em .9em;max-width:60em"
    text = "\n".join(filter(None, [title, *map(wrapped, paragraphs), verbatim]))
    show(text, f'<div style="{frame}"><b>{inline(title)}</b>{body}</div>')


def wrapped(text: str) -> str:
    """Fold prose to a readable width. Indented lines are code or numbers, and stay whole."""
    return "\n".join(
        line
        if line.startswith(" ")
        else textwrap.fill(line, 96, break_long_words=False, break_on_hyphens=False)
        for line in text.splitlines()
    )


def without_traceback(error: Error, message: str = "") -> Error:
    """Have IPython show only a message, by default the error's: the fault is not in our code."""
    text = wrapped(message or str(error))
    error._render_traceback_ = partial(str.splitlines, text)  # type: ignore[attr-defined]
    return error


def inline(text: str) -> str:
    """As HTML, with code where backticks mark it."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text))
