import re

from lockstep.api.progress_bar import progress_bar


def test_a_log_gets_a_few_plain_lines_and_no_bar(capsys):
    with progress_bar(total=500, desc="Prompts") as bar:
        for _ in range(500):
            bar.update()
    *earlier, last, end = capsys.readouterr().err.split("\n")
    assert re.fullmatch(r"Prompts: 500/500 \[[\d:]+<[\d:]+\]", last)
    assert not end
    assert len(earlier) < 5
    assert all(re.fullmatch(r"Prompts: \d+/500 \[.*\]", line) for line in earlier)
