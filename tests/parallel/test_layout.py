import pytest

from shardwright import ShardwrightError
from shardwright.config.layout import every, parse


@pytest.mark.parametrize(
    ("text", "ranks", "expected"),
    [
        (" Ring = 2 , DP=2", 4, "fsdp=2,ring=2"),
        ("ring", 3, "ring=3"),
        ("tp=2,fsdp", 8, "fsdp=4,tp=2"),
        ("pp", 1, "fsdp=1"),
        ("ep=4", 4, "fsdp=4,ep=4"),
        ("ep", 3, "fsdp=3,ep=3"),
        ("ep=4,fsdp=4,ring=2", 8, "fsdp=4,ring=2,ep=4"),
        ("pp=2,fsdp,ep", 8, "fsdp=4,pp=2,ep=4"),
    ],
)
def test_a_layout_is_read_in_any_order_and_case(text, ranks, expected):
    assert str(parse(text, ranks)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no axis ''"),
        ("rnig=4", "did you mean ring"),
        ("ring=0", "1 or more"),
        ("ring=two", "whole number"),
        ("dp=2,fsdp=2", "twice"),
        ("ring,fsdp", "only one may"),
        ("tp=2,tpsp=2", "keep one"),
        ("tp=3,fsdp", "a multiple of 3"),
        ("fsdp=2,pp=2,ep=4", "use fsdp=4,pp=2,ep=4"),
        ("ep=2", "needs 2 ranks"),
    ],
)
def test_an_impossible_layout_is_refused(text, message):
    with pytest.raises(ShardwrightError, match=message):
        parse(text, 4)


def test_every_layout_is_listed_once():
    assert [len(set(every(ranks))) for ranks in (1, 2, 4)] == [1, 8, 8 + 25]
    spread = {str(layout) for layout in every(2, experts=8) if layout.ep > 1}
    assert spread == {f"{axis}=2,ep=2" for axis in ("ddp", "fsdp", "ulysses", "ring")}
