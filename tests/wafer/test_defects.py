import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from waferscale.common.errors import InputError
from waferscale.wafer.hardware.defects import repair
from waferscale.wafer.hardware.file import load_hardware

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)
TEACH = load_hardware("teach")  # 8 x 8, with one spare row
WSE3 = load_hardware("wse3")


@pytest.mark.parametrize("cores", ["3,4;5,6", "3,4 5,6", "(3, 4), (5, 6)", "3 4;5 6", "3,4\n5,6\n", "3,4;5,6;3,4"])
def test_one_spare_row_mends_a_core_in_every_column(cores):
    result = repair(TEACH, cores)
    assert (result.dead_cores, result.spare_rows_needed, result.spares_ran_out) == (2, 1, False)
    assert (result.hardware.height, result.hardware.spare_rows, result.bytes_lost) == (8, 0, 0)


def test_the_worst_column_costs_every_column_its_rows():
    result = repair(TEACH, "3,0;3,4;3,8;5,6")
    assert result.spares_ran_out and (result.spare_rows, result.spare_rows_needed) == (1, 3)
    assert (result.hardware.height, result.rows_lost, result.cores_lost, result.bytes_lost) == (6, 2, 16, 16 * 49152)
    assert {source.key: source.mark for source in result.hardware.sources}["height"] == "derived"


@SEEDED
@given(st.sets(st.tuples(st.integers(0, 2), st.integers(0, 7)), min_size=1, max_size=7), st.integers(0, 3))
def test_against_walking_down_each_column(dead, spares):
    live = [[y for y in range(8 + spares) if (x, y) not in dead][:8] for x in range(8)]
    result = repair(TEACH, ";".join(f"{x},{y}" for x, y in dead), spare_rows=spares)
    assert result.hardware.height == min(map(len, live))
    assert result.cores_lost == TEACH.cores - result.hardware.cores


def test_a_rate_is_seeded_and_kills_its_share():
    result = repair(WSE3, "1%", 7)
    assert result == repair(WSE3, "1e-2", "7") == repair(WSE3, 0.01, 7) != repair(WSE3, "1 %", 8)
    assert result.dead_cores == pytest.approx(0.01 * 755 * (1170 + 91), abs=400)  # four standard deviations
    assert repair(WSE3, "0").hardware == WSE3


def test_more_spares_or_fewer_defects_never_cost_rows():
    by_spares = [repair(TEACH, "30%", 1, spares).hardware.height for spares in range(20)]
    by_rate = [repair(TEACH, f"{percent}%", 1).hardware.height for percent in range(30, -1, -1)]
    for heights in (by_spares, by_rate):
        assert heights == sorted(heights) and heights[0] < heights[-1] == 8


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("100%", "no row"),
        (";".join(f"2,{y}" for y in range(9)), "column 2 is dead"),
        ("8,0", "x runs from 0 to 7"),
        ("0,9", "from 0 to 8"),
        ("5", "ambiguous"),
        ("1", "ambiguous"),
        ("0,01%", "ambiguous"),
        ("101%", "above 100%"),
        ("-1%", "at least 0"),
        ("3,4;5", "list of cores"),
        ("many", "a rate such as"),
        pytest.param("1" + " " * 100_000 + "x", "a rate such as", id="long"),
    ],
)
def test_refusals(typed, cause):
    with pytest.raises(InputError, match=f"--dead-cores.*{cause}"):
        repair(TEACH, typed)


@SEEDED
@given(st.text("0123456789,;.%e-() ", max_size=8) | st.text(), st.integers(-1, 2**64))
def test_any_input_gives_a_mesh_or_our_error(typed, seed):
    try:
        assert 1 <= repair(TEACH, typed, seed).hardware.height <= 8
    except InputError as error:
        assert str(error).startswith("--")
