from lockstep._render.plots import size_curves
from unit.render.cases import case_of, report_of


def test_a_grid_of_sizes_gives_a_curve_along_each_of_its_lines():
    cases = [
        case_of({"a": m * k, "b": 2 * m * k}, name=f"matmul m={m} k={k}", model="ops:matmul", dims={"m": m, "k": k})
        for m in (4, 1, 2)
        for k in (8, 16)
    ]
    curves = {plot.title: [point.x for point in plot.points["b"]] for plot in size_curves(report_of(*cases))}
    assert len(curves) == 5
    assert (curves["matmul k=8, by m"], curves["matmul m=2, by k"]) == ([1, 2, 4], [8, 16])
