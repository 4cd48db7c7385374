"""A sweep from the command line, on local pods."""

import csv

SCRIPT = """
echo $X >> $STARTS; [ $X != 3 ] || [ -e $STARTS.mended ] || exit 7
echo "{\\"score\\": $X.5, \\"name\\": \\"text\\", \\"status\\": 1}" > $PODLEASE_OUTPUT_DIR/summary.json
"""


def test_a_sweep_delivers_each_member_and_a_resume_runs_only_what_is_left(cli):
    starts = cli.folder / "starts"
    job = cli.job(run=SCRIPT, gpu="none", pods=2, env={"STARTS": str(starts)}, sweep={"env.X": [1, 3]})
    options = ("--provider", "local", "--set", "env.NOTE==1+1")

    first = cli("run", job, *options, "--out", "first", code=1)
    heading, *rows = first.out.splitlines()[:3]
    assert heading.split() == ["Member", "Job", "env.X", "Status", "Cost", "score", "summary.status"]
    assert (rows[0].split()[-2], "failed (engine_failed)" in rows[1]) == ("1.5", True)

    starts.with_suffix(".mended").touch()
    second = cli("run", job, *options, "--out", "second", "--resume", 1, "--json").json
    assert (second["members"], second["parameters"], len(second["pods"])) == ([5, 6], {"env.NOTE": "=1+1"}, 1)
    assert sorted(starts.read_text().split()) == ["1", "3", "3"]
    assert all((cli.folder / "second" / number / "summary.json").exists() for number in "12")
    with (cli.folder / "second" / "sweep.csv").open(newline="") as table:
        found = [
            (row["env.X"], row["env.NOTE"], row["status"], row["score"]) for row in csv.DictReader(table)
        ]
    assert found == [("1", "'=1+1", "completed", "1.5"), ("3", "'=1+1", "completed", "3.5")]

    listed = cli("jobs").out.splitlines()[1:]
    assert [(line.split()[0], line.split()[-1]) for line in listed] == [
        ("4", "env.NOTE==1+1"),
        ("1", "env.NOTE==1+1"),
    ]
    assert cli.local_processes() == []
    assert list(cli.home.glob("jobs/**/inputs.tar")) == []
