from pydoc_data.topics import topics

import pytest

from fastai_accum import demo

LINES = [line.strip()[:12] + "é" for line in topics["types"].splitlines() if line.strip()][:80]


def test_the_users_text_reads_the_same_however_it_was_saved(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "_UPDATES", 3)
    outputs = []
    for separator, encoding in [("\n\n", "utf-8"), ("\r\n\r\n", "utf-8-sig"), ("\n", "utf-8")]:
        (tmp_path / "text.txt").write_bytes(separator.join(LINES).encode(encoding))
        demo.main(["--text", "text.txt"])
        outputs.append(capsys.readouterr().out.partition("The plan")[0])
    assert outputs[0] == outputs[1] == outputs[2]
    stock, ours, budgeted = (line for line in outputs[0].splitlines() if line.startswith("batch of"))
    assert stock.endswith("not exact") and ours.endswith("  exact") and budgeted.endswith("  exact")


@pytest.mark.parametrize(
    "content, cause",
    [
        (None, "No such file"),
        (b"", "0 lines"),
        (b"one line", "at least 64"),
        ("\n".join(LINES).encode("utf-16"), "not UTF-8"),
    ],
    ids=["missing", "empty", "short", "utf-16"],
)
def test_an_unusable_file_is_named(tmp_path, capsys, content, cause):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(SystemExit):
        demo.main(["--text", "text.txt"])
    assert cause in capsys.readouterr().err
