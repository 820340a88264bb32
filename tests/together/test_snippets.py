"""The manual's fenced Python snippets, which no notebook runs, compile and import what they use."""

import ast
import builtins
import json
import re
import symtable
from pathlib import Path

import pytest
import yaml

MANUAL = Path(__file__).parents[2] / "nbs"
READERS_OWN = {"dls", "new_dls", "train_dl", "valid_dl", "collate", "tokenizer", "model", "loss_func", "learn"}


def user_pages():
    sidebar = yaml.safe_load((MANUAL / "_quarto.yml").read_text(encoding="utf-8"))["website"]["sidebar"]["contents"]
    entries = [entry for part in sidebar if part["section"] != "For developers" for entry in part["contents"]]
    return [entry if isinstance(entry, str) else entry["href"] for entry in entries]


def code_on(page):
    "Yield each piece of code that a reader sees on `page`, in order, and whether it is a fenced snippet."
    text = (MANUAL / page).read_text(encoding="utf-8")
    cells = json.loads(text)["cells"] if page.endswith(".ipynb") else [{"cell_type": "markdown", "source": [text]}]
    for cell in cells:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            yield from ((code, True) for code in re.findall(r"``` ?python\n(.*?)```", source, re.DOTALL))
        elif not re.search(r"^# ?\| (export|hide|echo: false)", source, re.MULTILINE):
            yield source, False


def names_used(scope):
    "Return the global names that the code of `scope` reads, also in its functions and classes."
    own = {each.get_name() for each in scope.get_symbols() if each.is_referenced() and each.is_global()}
    return own.union(*map(names_used, scope.get_children()))


@pytest.mark.parametrize("page", user_pages())
def test_snippets_import_what_they_use(page):
    known = READERS_OWN | set(vars(builtins))
    for code, is_snippet in code_on(page):
        scope = symtable.symtable(code, page, "exec")
        known |= {each.get_name() for each in scope.get_symbols() if each.is_assigned() or each.is_imported()}
        if is_snippet:
            compile(code, page, "exec")
            for statement in ast.walk(ast.parse(code)):
                if isinstance(statement, ast.Import | ast.ImportFrom):
                    exec(ast.unparse(statement), {})
            assert not names_used(scope) - known, code
