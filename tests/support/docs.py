import re
import shlex
import textwrap

from tests.support.caches import REPOSITORY

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in REPOSITORY.glob("docs/*.md"))]


def code_blocks(page, language):
    found = re.findall(rf"(?ms)^ *```{language}\n(.*?)^ *```$", (REPOSITORY / page).read_text())
    return list(map(textwrap.dedent, found))


def command_lines(page):
    """The words of each command in the page's shell blocks."""
    lines = "".join(code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines]
