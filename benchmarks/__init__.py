"""onnxgrad beside its peers. Run `python -m benchmarks`.

`suites` decide what is measured, and import no engine. They send `jobs` to worker processes, where
`engines` run the `workloads`. `report` turns the results into tables and a chart.
"""
