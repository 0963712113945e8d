from benchmarks import harness, page


def test_a_section_replaces_its_own_rows_of_the_first_table_and_another_machines_are_marked(tmp_path):
    def write(title, machine, *ratios):
        bench = harness.Bench(tmp_path, 2, None)
        for job, (seconds, peaks) in enumerate(ratios):
            bench.headline(f"job {job}", "peer", seconds, [1.0] * len(seconds), *peaks)
        page.write(title, f"Measured on {machine}.\n\n| [a link](#chats) | 1 |", tmp_path / "page.md", bench.headlines)

    write("Reward models", "B", ([9.0], ()))
    write("Training", "A", ([5.0, 5.0], ()))
    write("Training", "A", ([0.9, 1.2], ()), ([1.5, 1.7], (1, 4)))
    write("Gains", "C")
    opening = (tmp_path / "page.md").read_text().partition("\n## Method")[0]
    assert "Measured on A." in opening
    assert opening.splitlines()[-3:] == [
        "| [job 0](#training) | peer | 1.05 (0.90 to 1.20), a draw |  |",
        "| [job 1](#training) | peer | 1.60 (1.50 to 1.70) | 0.25 |",
        "| [job 0](#reward-models) † | peer | 9.00, one turn |  |",
    ]
